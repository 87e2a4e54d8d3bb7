//! The calls to the system that have no safe wrapper. Only this file and `ipc::memory` are unsafe.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

/// Takes over a descriptor that this process was started with. Call it once for each.
pub fn inherit(number: u16) -> io::Result<OwnedFd> {
    // SAFETY: F_GETFD reads no memory, and only says whether the descriptor is open.
    if unsafe { libc::fcntl(number.into(), libc::F_GETFD) } < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is open, and nothing else in this process knows of it.
    Ok(unsafe { OwnedFd::from_raw_fd(number.into()) })
}

/// A terminal or a service manager signals the whole process group, but only control may decide
/// when a worker stops.
pub fn ignore_signals_for_control() {
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGUSR2] {
        // SAFETY: SIG_IGN runs no code of ours.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
}

/// Asks the scheduler for short time slices. From Linux 6.12, this thread then gets a core sooner
/// when it wakes while control is using that core. Its share of the CPU does not grow.
pub fn ask_for_short_turns() {
    const KEEP_POLICY: u64 = 0x08;
    const TURN_NANOSECONDS: u64 = 100_000;
    let Ok(nice) = rustix::process::getpriority_process(None) else { return };
    let wanted = libc::sched_attr {
        size: size_of::<libc::sched_attr>() as u32,
        sched_policy: 0,
        sched_flags: KEEP_POLICY,
        sched_nice: nice,
        sched_priority: 0,
        sched_runtime: TURN_NANOSECONDS,
        sched_deadline: 0,
        sched_period: 0,
    };
    // SAFETY: the kernel reads `size` bytes of `wanted`. If it refuses, nothing changes.
    unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const wanted, 0) };
}

/// The bytes that the kernel holds for a socket, and that the other end has yet to take.
pub fn unsent(socket: BorrowedFd) -> usize {
    let mut count: libc::c_int = 0;
    // SAFETY: TIOCOUTQ writes one int, or fails and writes nothing.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut count) };
    count as usize
}

/// Whether the other host has acknowledged nothing for `seconds`, despite retransmissions or
/// probes.
///
/// TCP_USER_TIMEOUT is not used, because it would also give up on a host that answers with a zero
/// window.
pub fn has_vanished(socket: BorrowedFd, seconds: f64) -> bool {
    let mut words = [0u32; 15]; // the start of struct tcp_info
    let (into, mut size) = (words.as_mut_ptr().cast(), size_of_val(&words) as libc::socklen_t);
    let descriptor = socket.as_raw_fd();
    // SAFETY: the kernel writes at most `size` bytes. If the socket is not TCP they all stay zero.
    unsafe { libc::getsockopt(descriptor, libc::IPPROTO_TCP, libc::TCP_INFO, into, &raw mut size) };
    let [_, _, retransmits, probes] = words[0].to_ne_bytes();
    let (since_sending, since_acknowledgement) = (words[11], words[14]);
    let unanswered = probes > 1 || (retransmits > 0 && since_acknowledgement > since_sending);
    unanswered && f64::from(since_acknowledgement) >= seconds * 1000.0
}
