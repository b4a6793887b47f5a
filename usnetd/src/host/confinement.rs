//! Confines the forwarder or a relay with Landlock and seccomp. This happens before the process
//! starts a second thread or reads a packet.

use std::collections::BTreeMap;
use std::io;

use landlock::{ABI, Access, AccessFs, AccessNet, LandlockStatus, Ruleset, RulesetAttr, Scope};
use nix::libc;
use seccompiler::SeccompCmpOp::{Eq, MaskedEq};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCondition, SeccompFilter, SeccompRule,
};
use usnet_control::Confinement;
use usnet_sys::{Context, netmap};

/// The system calls that are allowed with any arguments. None reaches a file or the network other than
/// through an fd that the process already has.
const ALLOWED: &[libc::c_long] = &[
    libc::SYS_read,
    libc::SYS_readv,
    libc::SYS_write,
    libc::SYS_writev,
    libc::SYS_close,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_recvmmsg,
    libc::SYS_sendto,
    libc::SYS_sendmsg,
    libc::SYS_sendmmsg,
    libc::SYS_accept4,
    libc::SYS_shutdown,
    libc::SYS_getsockopt,
    libc::SYS_epoll_create1,
    libc::SYS_epoll_ctl,
    libc::SYS_epoll_pwait2,
    libc::SYS_eventfd2,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_poll,
    libc::SYS_ppoll,
    libc::SYS_pidfd_open,
    libc::SYS_memfd_create,
    libc::SYS_ftruncate,
    libc::SYS_fallocate,
    libc::SYS_fstat,
    libc::SYS_lseek,
    libc::SYS_brk,
    libc::SYS_madvise,
    libc::SYS_mremap,
    libc::SYS_munmap,
    libc::SYS_futex,
    libc::SYS_rseq,
    libc::SYS_set_robust_list,
    libc::SYS_sched_getaffinity,
    libc::SYS_sched_yield,
    libc::SYS_sigaltstack,
    libc::SYS_rt_sigaction,
    libc::SYS_rt_sigprocmask,
    libc::SYS_rt_sigreturn,
    libc::SYS_restart_syscall,
    libc::SYS_timer_create,
    libc::SYS_timer_settime,
    libc::SYS_timer_delete,
    libc::SYS_clock_gettime,
    libc::SYS_clock_nanosleep,
    libc::SYS_nanosleep,
    libc::SYS_getrandom,
    libc::SYS_getpid,
    libc::SYS_getppid,
    libc::SYS_gettid,
    libc::SYS_getuid,
    libc::SYS_exit,
    libc::SYS_exit_group,
];

/// These fail with `ENOSYS`. libc and the backtrace code try them, but can do without.
const UNIMPLEMENTED: &[libc::c_long] = &[
    // Its flags are behind a pointer, which seccomp cannot follow. libc falls back to `clone`.
    libc::SYS_clone3,
    libc::SYS_openat,
    libc::SYS_newfstatat,
    libc::SYS_statx,
    libc::SYS_getcwd,
    libc::SYS_readlinkat,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_open,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_readlink,
];

/// Gives up access to all files and most system calls. The process must have
/// [left root](super::privileges::Account::assume) already.
pub(crate) fn enter() -> io::Result<Confinement> {
    let landlock = enter_landlock().map_err(io::Error::other);
    let landlock = landlock.context("entering Landlock")?;
    let permitted = caps::read(None, caps::CapSet::Permitted).map_err(io::Error::other)?;
    let confinement = Confinement {
        no_capabilities: permitted.is_empty(),
        no_new_privileges: nix::sys::prctl::get_no_new_privs()?,
        seccomp: true,
        landlock,
    };
    let filtered = install_seccomp().map_err(io::Error::other);
    filtered.context("installing the seccomp filter")?;
    Ok(confinement)
}

/// Denies everything that Landlock can. Returns the ABI version in force, if the kernel has Landlock.
fn enter_landlock() -> Result<Option<u8>, landlock::RulesetError> {
    let newest = ABI::V9;
    let rules = Ruleset::default()
        .handle_access(AccessFs::from_all(newest))?
        .handle_access(AccessNet::from_all(newest))?
        .scope(Scope::from_all(newest))?;
    Ok(match rules.create()?.restrict_self()?.landlock {
        LandlockStatus::Available { effective_abi, .. } => Some(effective_abi.min(newest) as u8),
        _ => None,
    })
}

/// Installs the seccomp filters. Any system call that is not listed kills the process.
fn install_seccomp() -> Result<(), seccompiler::Error> {
    let any_of = |values: &[u64]| Vec::from_iter(values.iter().map(|&value| (Eq, value)));
    let bit = |bit: libc::c_int, is_set: bool| {
        vec![(MaskedEq(bit as u64), if is_set { bit as u64 } else { 0 })]
    };
    let commands = [libc::F_GETFD, libc::F_DUPFD_CLOEXEC, libc::F_ADD_SEALS];
    let xdp_address_len = size_of::<libc::sockaddr_xdp>() as u64;
    // Each system call, the index of one argument, and the values that are allowed for it.
    let restricted = [
        (libc::SYS_mmap, 2, bit(libc::PROT_EXEC, false)),
        (libc::SYS_mprotect, 2, bit(libc::PROT_EXEC, false)),
        (libc::SYS_clone, 0, bit(libc::CLONE_THREAD, true)),
        (libc::SYS_tgkill, 0, any_of(&[std::process::id().into()])),
        (libc::SYS_sched_setaffinity, 0, any_of(&[0])),
        (libc::SYS_prctl, 0, any_of(&[libc::PR_SET_NAME as u64])),
        (libc::SYS_fcntl, 1, any_of(&commands.map(|n| n as u64))),
        (libc::SYS_ioctl, 1, any_of(&netmap::SYNC_REQUESTS)),
        (libc::SYS_socketpair, 0, any_of(&[libc::AF_UNIX as u64])),
        (libc::SYS_setsockopt, 1, any_of(&[libc::SOL_XDP as u64])),
        // `sockaddr_ll` is longer, so an `AF_PACKET` socket cannot be rebound to another interface.
        (libc::SYS_bind, 2, any_of(&[xdp_address_len])),
    ];
    let unconditional =
        |calls: &[libc::c_long]| BTreeMap::from_iter(calls.iter().map(|&call| (call, Vec::new())));
    let mut listed = unconditional(&[ALLOWED, UNIMPLEMENTED].concat());
    for (call, index, choices) in restricted {
        for (test, value) in choices {
            let condition = SeccompCondition::new(index, SeccompCmpArgLen::Dword, test, value)?;
            (listed.entry(call).or_default()).push(SeccompRule::new(vec![condition])?);
        }
    }
    let enosys = SeccompAction::Errno(libc::ENOSYS as u32);
    // A seccompiler filter has only one action for all its matches, so `ENOSYS` and "allow" need a
    // filter each. The kernel runs both, and applies the stricter result.
    for (calls, otherwise, then) in [
        (unconditional(UNIMPLEMENTED), SeccompAction::Allow, enosys),
        (listed, SeccompAction::KillProcess, SeccompAction::Allow),
    ] {
        let filter =
            SeccompFilter::new(calls, otherwise, then, std::env::consts::ARCH.try_into()?)?;
        seccompiler::apply_filter(&BpfProgram::try_from(filter)?)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::Command;

    use super::*;

    const ACTION: &str = "USNET_TEST_ACTION";

    /// The test runs itself again for each action, since a filter cannot be removed.
    #[test]
    fn the_filter_lets_threads_start_and_kills_for_anything_new() {
        if let Ok(action) = std::env::var(ACTION) {
            install_seccomp().unwrap();
            let done = match &*action {
                "thread" => std::thread::spawn(|| ()).join().is_ok(),
                "file" => std::fs::File::open("/").is_ok(),
                "socket" => std::os::unix::net::UnixDatagram::unbound().is_ok(),
                "signal" => nix::sys::signal::kill(nix::unistd::getppid(), None).is_ok(),
                _ => Command::new("/bin/true").status().is_ok(),
            };
            std::process::exit(if done { 10 } else { 11 });
        }
        let outcome = |action| {
            let mut again = Command::new(std::env::current_exe().unwrap());
            again
                .arg("the_filter_lets_threads_start")
                .env(ACTION, action);
            let scratch = tempfile::tempdir().unwrap();
            let status = again.current_dir(&scratch).output().unwrap().status;
            status.code().or(status.signal()).unwrap()
        };
        assert_eq!(
            ["thread", "file", "socket", "signal", "program"].map(outcome),
            [10, 11, libc::SIGSYS, libc::SIGSYS, libc::SIGSYS]
        );
    }
}
