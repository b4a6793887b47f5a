//! The `bpf` system call: maps and programs.

pub mod tcx;

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use nix::errno::Errno;

/// One eBPF instruction (RFC 9669).
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Instruction {
    code: u8,
    registers: u8,
    /// For a jump, its distance in instructions after the next one.
    pub offset: i16,
    immediate: i32,
}

impl Instruction {
    /// Encodes an instruction. `destination` and `source` are register numbers.
    pub const fn new(code: u8, destination: u8, source: u8, offset: i16, immediate: i32) -> Self {
        let registers = match cfg!(target_endian = "little") {
            true => source << 4 | destination,
            false => destination << 4 | source,
        };
        Self {
            code,
            registers,
            offset,
            immediate,
        }
    }
}

/// `enum bpf_map_type`.
#[derive(Clone, Copy)]
pub enum MapKind {
    /// `BPF_MAP_TYPE_PROG_ARRAY`.
    Programs = 3,
    /// `BPF_MAP_TYPE_LRU_HASH`.
    LruHash = 9,
    /// `BPF_MAP_TYPE_LPM_TRIE`.
    PrefixTrie = 11,
    /// `BPF_MAP_TYPE_SOCKMAP`.
    Sockets = 15,
    /// `BPF_MAP_TYPE_XSKMAP`.
    XdpSockets = 17,
}

/// `enum bpf_prog_type`.
#[derive(Clone, Copy)]
pub enum ProgramKind {
    /// `BPF_PROG_TYPE_SOCKET_FILTER`.
    SocketFilter = 1,
    /// `BPF_PROG_TYPE_SCHED_CLS`, for tc filters and tcx.
    TrafficControl = 3,
    /// `BPF_PROG_TYPE_XDP`.
    Xdp = 6,
}

/// Calls `bpf` with the leading fields of `union bpf_attr`; the kernel takes the rest as zero.
///
/// # Safety
///
/// Every address in `attributes` must be valid for as much as `command` reads or writes there.
unsafe fn bpf<T>(command: i32, attributes: &mut T) -> io::Result<i32> {
    let (pointer, len) = (std::ptr::from_mut(attributes), size_of::<T>());
    // SAFETY: `pointer` is valid for `len` bytes, and the caller guarantees the addresses in it.
    Ok(Errno::result(unsafe { libc::syscall(libc::SYS_bpf, command, pointer, len) })? as i32)
}

/// As [`bpf`], for a command that returns a new descriptor.
unsafe fn create<T>(command: i32, attributes: &mut T) -> io::Result<OwnedFd> {
    // SAFETY: The caller upholds the safety condition of `bpf`.
    let raw = unsafe { bpf(command, attributes) }?;
    // SAFETY: The descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(raw) })
}

/// A BPF map.
#[derive(Debug)]
pub struct Map {
    descriptor: OwnedFd,
    key_and_value_len: [usize; 2],
}

impl Map {
    /// Creates a map for up to `entries` entries.
    pub fn new(kind: MapKind, key_len: u32, value_len: u32, entries: u32) -> io::Result<Self> {
        const MAP_CREATE: i32 = 0;
        const NO_PREALLOCATION: u32 = 1;
        let flags = NO_PREALLOCATION * u32::from(matches!(kind, MapKind::PrefixTrie));
        let mut attributes = [kind as u32, key_len, value_len, entries, flags];
        Ok(Self {
            // SAFETY: The attributes hold no pointers.
            descriptor: unsafe { create(MAP_CREATE, &mut attributes) }?,
            key_and_value_len: [key_len as usize, value_len as usize],
        })
    }

    /// Creates an array whose values are programs or sockets.
    pub fn of_descriptors(kind: MapKind, entries: u32) -> io::Result<Self> {
        Self::new(kind, 4, 4, entries)
    }

    /// Puts a program or socket into a map from [`Self::of_descriptors`].
    pub fn set(&self, index: u32, descriptor: BorrowedFd<'_>) -> io::Result<()> {
        self.insert(&index.to_ne_bytes(), &descriptor.as_raw_fd().to_ne_bytes())
    }

    /// Adds or replaces an entry. Panics if the key or the value has the wrong length.
    pub fn insert(&self, key: &[u8], value: &[u8]) -> io::Result<()> {
        const MAP_UPDATE_ELEM: i32 = 2;
        #[repr(C)]
        struct Update {
            map: [u32; 2],
            key: u64,
            value: u64,
        }
        assert_eq!([key.len(), value.len()], self.key_and_value_len);
        let mut update = Update {
            map: [self.descriptor.as_raw_fd() as u32, 0],
            key: key.as_ptr() as u64,
            value: value.as_ptr() as u64,
        };
        // SAFETY: The key and the value have the sizes that the kernel reads.
        unsafe { bpf(MAP_UPDATE_ELEM, &mut update) }.map(drop)
    }
}

impl AsFd for Map {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

/// The id under which the kernel lists a program.
pub fn program_id(program: BorrowedFd<'_>) -> io::Result<u32> {
    const OBJ_GET_INFO_BY_FD: i32 = 15;
    #[repr(C)]
    struct GetInfo {
        program: i32,
        len: u32,
        info: u64,
    }
    let mut type_and_id = [0_u32; 2];
    let mut request = GetInfo {
        program: program.as_raw_fd(),
        len: size_of_val(&type_and_id) as u32,
        info: type_and_id.as_mut_ptr() as u64,
    };
    // SAFETY: The kernel writes at most `len` bytes at `info`.
    unsafe { bpf(OBJ_GET_INFO_BY_FD, &mut request) }?;
    Ok(type_and_id[1])
}

/// Loads a program, which `bpftool` and `tc` then show under the name `usnetd`.
pub fn load(kind: ProgramKind, code: &[Instruction]) -> io::Result<OwnedFd> {
    const PROG_LOAD: i32 = 5;
    /// `BPF_F_XDP_HAS_FRAGS`, without which a driver allows no MTU above a page.
    const TAKES_SEVERAL_BUFFERS: u32 = 1 << 5;
    #[repr(C)]
    struct Load {
        kind: u32,
        count: u32,
        code: u64,
        licence: u64,
        log: [u64; 2],
        version: u32,
        flags: u32,
        name: [u8; 16],
    }
    let mut load = Load {
        kind: kind as u32,
        count: code.len() as u32,
        code: code.as_ptr() as u64,
        // The kernel's name for the MIT licence. Only a program with a GPL-compatible licence may
        // call `bpf_fib_lookup`.
        licence: c"Dual MIT/GPL".as_ptr() as u64,
        log: [0; 2],
        version: 0,
        flags: TAKES_SEVERAL_BUFFERS * u32::from(matches!(kind, ProgramKind::Xdp)),
        name: *b"usnetd\0\0\0\0\0\0\0\0\0\0",
    };
    // SAFETY: `code` holds `count` instructions, the licence ends in a NUL, and there is no log.
    unsafe { create(PROG_LOAD, &mut load) }
}
