//! A small eBPF assembler (RFC 9669), with named registers and labels.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};

use usnet_sys::bpf;
use usnet_sys::bpf::{Instruction, Map, ProgramKind};

/// `R0` holds results, and `R1` to `R5` a helper's arguments. `R6` to `R9` are preserved across
/// calls.
#[derive(Clone, Copy)]
pub(super) enum Register {
    R0,
    R1,
    R2,
    R3,
    R4,
    R5,
    /// `R6`, in which every program keeps its context pointer (`__sk_buff` or `xdp_md`).
    Context,
    R7,
    R8,
    R9,
    /// `R10`, the frame pointer. Stack offsets are negative.
    Stack,
}

/// The source of an instruction, or an argument of a helper.
#[derive(Clone, Copy, derive_more::From)]
pub(super) enum Operand {
    #[from]
    Register(Register),
    #[from(i32, u16, u8)]
    Number(i32),
    /// The address of this offset on the stack. Only [`Program::set`] accepts it.
    Local(i16),
    /// A map's descriptor. Only [`Program::set`] accepts it.
    Map(RawFd),
}

impl From<&Map> for Operand {
    fn from(map: &Map) -> Self {
        Self::Map(map.as_fd().as_raw_fd())
    }
}

pub(super) type Label = &'static str;

/// The width of an access to memory.
#[derive(Clone, Copy)]
pub(super) enum Width {
    U32 = 0x00,
    U16 = 0x08,
    U8 = 0x10,
    U64 = 0x18,
}

/// An operation on 64 bits.
#[derive(Clone, Copy)]
pub(super) enum Operation {
    Add = 0x00,
    Multiply = 0x20,
    And = 0x50,
    Move = 0xb0,
}

/// An unsigned comparison of 64 bits.
#[derive(Clone, Copy)]
pub(super) enum Condition {
    Equal = 0x10,
    Above = 0x20,
    HasAnyBitOf = 0x40,
    NotEqual = 0x50,
    Below = 0xa0,
}

/// `enum bpf_func_id`.
#[derive(Clone, Copy)]
pub(super) enum Helper {
    MapLookup = 1,
    MapUpdate = 2,
    Nanoseconds = 5,
    TailCall = 12,
    PopVlan = 19,
    Redirect = 23,
    LoadBytes = 26,
    ChangeType = 32,
    RedirectMap = 51,
    FibLookup = 69,
    LookupUdp = 85,
    ReleaseSocket = 86,
    LookupTcp = 99,
    AssignSocket = 124,
    RedirectToNeighbour = 152,
}

const FROM_REGISTER: u8 = 0x08;
const ARITHMETIC: u8 = 0x07;
const JUMP: u8 = 0x05;
const FROM_BIG_ENDIAN: u8 = 0xdc;

/// A program being assembled. A jump goes forward to the next label of its name, so the same piece
/// of code can be emitted twice.
#[derive(Default)]
pub(super) struct Program {
    code: Vec<Instruction>,
    labels: Vec<(usize, Label)>,
    jumps: Vec<(usize, Label)>,
}

impl Program {
    pub(super) fn new() -> Self {
        let mut program = Self::default();
        program.set(Register::Context, Register::R1);
        program
    }

    fn push(&mut self, opcode: u8, target: Register, offset: i16, source: Operand) {
        let (register, immediate) = match source {
            Operand::Register(register) => (register as u8, 0),
            Operand::Number(number) => (0, number),
            _ => unreachable!("an address must be set in a register first"),
        };
        let instruction = Instruction::new(opcode, target as u8, register, offset, immediate);
        self.code.push(instruction);
    }

    fn push_binary(&mut self, opcode: u8, target: Register, source: Operand) {
        let source_bit = FROM_REGISTER * u8::from(matches!(source, Operand::Register(_)));
        self.push(opcode | source_bit, target, 0, source);
    }

    pub(super) fn apply(&mut self, target: Register, operation: Operation, by: impl Into<Operand>) {
        self.push_binary(ARITHMETIC | operation as u8, target, by.into());
    }

    pub(super) fn set(&mut self, target: Register, source: impl Into<Operand>) {
        const LOAD_WIDE: u8 = 0x18;
        const MAP_DESCRIPTOR: u8 = 1;
        match source.into() {
            Operand::Local(offset) => {
                self.set(target, Register::Stack);
                self.apply(target, Operation::Add, i32::from(offset));
            }
            Operand::Map(fd) => {
                let low = Instruction::new(LOAD_WIDE, target as u8, MAP_DESCRIPTOR, 0, fd);
                self.code.extend([low, Instruction::new(0, 0, 0, 0, 0)]);
            }
            source => self.apply(target, Operation::Move, source),
        }
    }

    pub(super) fn load(&mut self, target: Register, width: Width, base: Register, offset: i16) {
        self.push(0x61 | width as u8, target, offset, base.into());
    }

    /// Loads 16 bits in the network's byte order from the stack.
    pub(super) fn load_big_endian(&mut self, target: Register, offset: i16) {
        self.load(target, Width::U16, Register::Stack, offset);
        self.push(FROM_BIG_ENDIAN, target, 0, 16.into());
    }

    /// As [`Self::load_big_endian`], for 32 bits.
    pub(super) fn load_big_endian_word(&mut self, target: Register, offset: i16) {
        self.load(target, Width::U32, Register::Stack, offset);
        self.push(FROM_BIG_ENDIAN, target, 0, 32.into());
    }

    pub(super) fn store(
        &mut self,
        width: Width,
        base: Register,
        at: i16,
        from: impl Into<Operand>,
    ) {
        let source = from.into();
        let class = 0x62 + u8::from(matches!(source, Operand::Register(_)));
        self.push(class | width as u8, base, at, source);
    }

    /// Copies an even number of bytes within the stack, through `R0`.
    pub(super) fn copy(&mut self, to: i16, from: i16, len: i16) {
        for offset in (0..len).step_by(2) {
            self.load(Register::R0, Width::U16, Register::Stack, from + offset);
            self.store(Width::U16, Register::Stack, to + offset, Register::R0);
        }
    }

    /// Clears a multiple of eight bytes of the stack.
    pub(super) fn clear(&mut self, start: i16, len: i16) {
        for offset in (start..start + len).step_by(8) {
            self.store(Width::U64, Register::Stack, offset, 0);
        }
    }

    pub(super) fn call(&mut self, helper: Helper, arguments: &[Operand]) {
        use Register::{R1, R2, R3, R4, R5};
        for (register, &argument) in [R1, R2, R3, R4, R5].into_iter().zip(arguments) {
            self.set(register, argument);
        }
        self.push(0x85, Register::R0, 0, (helper as i32).into());
    }

    /// Looks up the key at this stack offset. `R0` then points at the value, or is zero.
    pub(super) fn look_up(&mut self, map: &Map, key: i16) {
        self.call(Helper::MapLookup, &[map.into(), Operand::Local(key)]);
    }

    pub(super) fn label(&mut self, name: Label) {
        self.labels.push((self.code.len(), name));
    }

    pub(super) fn jump(&mut self, label: Label) {
        self.jumps.push((self.code.len(), label));
        self.push(JUMP, Register::R0, 0, 0.into());
    }

    pub(super) fn jump_if(
        &mut self,
        a: Register,
        test: Condition,
        b: impl Into<Operand>,
        to: Label,
    ) {
        self.jumps.push((self.code.len(), to));
        self.push_binary(JUMP | test as u8, a, b.into());
    }

    /// Loads a 32-bit field of the context into `R0`, and jumps if it meets the condition.
    pub(super) fn jump_if_field(&mut self, field: i16, test: Condition, value: i32, to: Label) {
        self.load(Register::R0, Width::U32, Register::Context, field);
        self.jump_if(Register::R0, test, value, to);
    }

    /// Loads a byte of the stack into `R0`, and jumps if it meets the condition.
    pub(super) fn jump_if_byte(&mut self, offset: i16, test: Condition, value: i32, to: Label) {
        self.load(Register::R0, Width::U8, Register::Stack, offset);
        self.jump_if(Register::R0, test, value, to);
    }

    pub(super) fn exit(&mut self, result: impl Into<Operand>) {
        self.set(Register::R0, result);
        self.push(0x95, Register::R0, 0, 0.into());
    }

    /// Resolves the labels, and gives the program to the kernel.
    pub(super) fn finish(mut self, kind: ProgramKind) -> io::Result<OwnedFd> {
        for (position, name) in self.jumps {
            let next = (self.labels.iter()).find(|&&(at, label)| label == name && at > position);
            let (target, _) = next.expect("each jump has its label");
            self.code[position].offset = (target - position - 1) as i16;
        }
        bpf::load(kind, &self.code)
    }
}
