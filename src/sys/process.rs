//! Wraps the system calls for forking, inherited descriptors, signals, resource limits and CPUs.

use std::io::{self, Read};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Mutex;
use std::time::Duration;

use nix::unistd::ForkResult;
use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, setrlimit};
use rustix::thread::CpuSet;

use super::checked;

/// Returns the child's id in the parent, and `None` in the child. Refuses once a thread has been started.
pub fn fork() -> io::Result<Option<Pid>> {
    if std::fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() > 1) {
        return Err(io::Error::other("cannot fork once threads run"));
    }
    // SAFETY: this is the only thread, so the child inherits no lock that another one holds.
    match unsafe { nix::unistd::fork() }? {
        ForkResult::Parent { child } => Ok(Pid::from_raw(child.as_raw())),
        ForkResult::Child => Ok(None),
    }
}

/// Takes ownership of a descriptor that our parent left open for us.
pub fn take_inherited(number: RawFd) -> io::Result<OwnedFd> {
    static TAKING: Mutex<()> = Mutex::new(());
    let _guard = TAKING.lock();
    // SAFETY: reading the flags is harmless for any number.
    let flags = checked(unsafe { libc::fcntl(number, libc::F_GETFD) } as isize)?;
    // All that this process opens is close-on-exec, so a descriptor that is not has no owner here.
    if number <= 2 || flags as i32 & libc::FD_CLOEXEC != 0 {
        return Err(io::Error::other(format!("descriptor {number} was not inherited")));
    }
    // SAFETY: it is open and has no owner, as checked above; the flag set below keeps it from being taken twice.
    let descriptor = unsafe { OwnedFd::from_raw_fd(number) };
    rustix::io::fcntl_setfd(&descriptor, rustix::io::FdFlags::CLOEXEC)?;
    Ok(descriptor)
}

/// For a child that does not exec: lets go of all that an exec would close, except `kept`. Each number is pointed
/// at `/dev/null` instead of being closed, so its owner, if it is ever dropped, closes nothing else.
pub fn release_descriptors(kept: BorrowedFd<'_>) {
    let Ok(null) = std::fs::File::open("/dev/null") else { return };
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten();
    let listed: Vec<RawFd> = entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect();
    for number in listed.into_iter().filter(|number| ![kept.as_raw_fd(), null.as_raw_fd()].contains(number)) {
        // SAFETY: both calls are harmless for any number, and an open one stays open.
        unsafe {
            if libc::fcntl(number, libc::F_GETFD) == libc::FD_CLOEXEC {
                libc::dup3(null.as_raw_fd(), number, libc::O_CLOEXEC);
            }
        }
    }
}

/// Leaves `descriptor` open, under the same number, in the program that `command` starts.
pub fn inherit_fd(command: &mut Command, descriptor: BorrowedFd<'_>) {
    let number = descriptor.as_raw_fd();
    // SAFETY: the closure makes one async-signal-safe system call, which is harmless for any number.
    unsafe { command.pre_exec(move || Ok(checked(libc::fcntl(number, libc::F_SETFD, 0) as isize).map(drop)?)) };
}

/// The program gets only its three standard descriptors, and none that this process has inherited.
pub fn inherit_no_fd(command: &mut Command) {
    // SAFETY: the closure makes one async-signal-safe system call, which only sets flags.
    unsafe {
        command.pre_exec(|| {
            let returned = libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC);
            Ok(checked(returned as isize).map(drop)?)
        })
    };
}

/// Starts the program as a grandchild whose parent exits at once, and returns a pidfd for it.
pub fn spawn_orphan(mut command: Command) -> io::Result<OwnedFd> {
    let (mut reader, writer) = io::pipe()?;
    let fork_again = move || {
        // SAFETY: this is the only thread of a child that has just been forked.
        if let ForkResult::Parent { child } = unsafe { nix::unistd::fork() }? {
            let _ = rustix::io::write(&writer, &child.as_raw().to_ne_bytes());
            // SAFETY: it runs none of our code.
            unsafe { libc::_exit(0) };
        }
        Ok(())
    };
    // SAFETY: the closure allocates nothing, and makes only async-signal-safe calls.
    unsafe { command.pre_exec(fork_again) }.spawn()?.wait()?;
    drop(command);
    let mut pid = [0; 4];
    reader.read_exact(&mut pid)?;
    let pid = Pid::from_raw(i32::from_ne_bytes(pid)).ok_or(io::ErrorKind::InvalidData)?;
    Ok(rustix::process::pidfd_open(pid, rustix::process::PidfdFlags::empty())?)
}

/// The program gets TERM when the thread that starts it ends, also if that is killed.
pub fn end_with_this_thread(command: &mut Command) {
    // SAFETY: the closure makes one async-signal-safe system call.
    unsafe { command.pre_exec(|| Ok(rustix::process::set_parent_process_death_signal(Some(Signal::TERM))?)) };
}

pub fn is_ignored(signal: libc::c_int) -> bool {
    // SAFETY: zeroes are a valid `sigaction`, and with no new action the call only writes the present one to it.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Until a handler is installed, these signals do nothing.
pub fn ignore_signals(signals: &[libc::c_int]) {
    for &signal in signals {
        // SAFETY: ignoring a signal runs none of our code.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
}

/// Raises the soft limit to the hard one, and returns it.
pub fn raise_limit(resource: Resource) -> u64 {
    let maximum = getrlimit(resource).maximum;
    let _ = setrlimit(resource, Rlimit { current: maximum, maximum });
    getrlimit(resource).current.unwrap_or(u64::MAX)
}

/// A core dump would hold private keys. The limit alone does not stop one that is piped to a program.
pub fn forbid_core_dumps() -> io::Result<()> {
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
    Ok(rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable)?)
}

pub fn allowed_cpus() -> io::Result<Vec<usize>> {
    let mask = rustix::thread::sched_getaffinity(None)?;
    Ok((0..CpuSet::MAX_CPU).filter(|&cpu| mask.is_set(cpu)).collect())
}

/// The CPU time of one of our own threads.
pub fn thread_cpu_time(thread: Pid) -> Option<Duration> {
    // The kernel's MAKE_THREAD_CPUCLOCK(tid, CPUCLOCK_SCHED).
    let clock = (!thread.as_raw_nonzero().get() << 3) | 6;
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the kernel writes one `timespec` to a live one.
    checked(unsafe { libc::clock_gettime(clock, &mut time) } as isize).ok()?;
    Some(Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}
