//! What this process can run out of. A shortage is logged and counted, and blamed on no backend.

use std::cell::OnceCell;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::rc::Rc;
use std::{fmt, io};

use crate::dialling::describe;
use crate::ipc::counters::{Row, SHORTAGES};
use crate::logs::{Level, Throttle};

/// An allocation that fails ends the process, so no new connection is made unless this much memory
/// is free.
const MEMORY_TO_SPARE: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Resource {
    Descriptors,
    Ports,
    Memory,
}

/// The shortages that have no error number of their own.
#[derive(Debug)]
pub enum Shortage {
    /// No local port is free for this destination.
    NoPort(std::net::SocketAddr),
    /// Control has run out of a resource, and has already counted the shortage.
    InControl,
}

impl fmt::Display for Shortage {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::NoPort(address) => write!(to, "no local port is free to reach {address}"),
            Self::InControl => write!(to, "control cannot open a relay"),
        }
    }
}

impl std::error::Error for Shortage {}

thread_local! {
    static COUNTS: OnceCell<Rc<Row>> = const { OnceCell::new() };
    static COMPLAINTS: Throttle = Throttle::new(10.0);
}

pub fn count_in(row: Rc<Row>) {
    COUNTS.with(|counts| counts.set(row).unwrap_or_default());
}

fn named(error: &io::Error) -> Option<&Shortage> {
    error.get_ref()?.downcast_ref()
}

pub fn resource_of(error: &io::Error) -> Option<Resource> {
    match error.raw_os_error() {
        Some(libc::EMFILE | libc::ENFILE) => Some(Resource::Descriptors),
        Some(libc::ENOBUFS | libc::ENOMEM) => Some(Resource::Memory),
        _ => matches!(named(error), Some(Shortage::NoPort(_))).then_some(Resource::Ports),
    }
}

/// Whether the error is a shortage, either in this process or in control.
pub fn is_shortage(error: &io::Error) -> bool {
    resource_of(error).is_some() || named(error).is_some()
}

/// If the error is a shortage, counts and logs it. Returns whether it is one.
pub fn note(error: &io::Error) -> bool {
    if let Some(resource) = resource_of(error) {
        COUNTS.with(|counts| counts.get().map(|row| row.add(SHORTAGES + resource as usize, 1)));
        let message = ["out of descriptors", "out of ports", "out of memory"][resource as usize];
        COMPLAINTS.with(|complaints| {
            complaints.log(Level::Error, message, |line| {
                line.text("reason", describe(error)).number("pid", std::process::id())
            });
        });
    }
    is_shortage(error)
}

/// The kernel drops descriptors that their receiver has no room for, and gives it no error.
pub fn note_lost_descriptors() {
    note(&io::Error::from_raw_os_error(libc::EMFILE));
}

/// Fails if no descriptor is free. This is for libraries that would otherwise fail silently.
pub fn require_descriptor() -> io::Result<()> {
    UnixDatagram::unbound().map(drop)
}

pub fn require_memory() -> io::Result<()> {
    let mut spare = Vec::<u8>::new();
    let reserved = spare.try_reserve_exact(MEMORY_TO_SPARE);
    std::hint::black_box(&spare);
    reserved.map_err(|_| io::Error::from_raw_os_error(libc::ENOMEM))
}

/// Whether the two descriptors that a new client needs are free: one for its connection, and one
/// for its backend's.
pub fn has_two_descriptors() -> bool {
    !UnixStream::pair().is_err_and(|error| resource_of(&error) == Some(Resource::Descriptors))
}
