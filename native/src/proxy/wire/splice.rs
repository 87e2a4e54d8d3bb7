//! Passing a large body from one socket to another inside the kernel, with no copy.
//!
//! The worker has one pipe for this, which is empty again before any other task runs. What the
//! receiver does not take at once is read out of the pipe, and kept as any unsent bytes are.

use std::io;
use std::os::fd::OwnedFd;
use std::task::{Context, Poll, ready};

use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
use tokio::io::Interest;

use super::{BYTES_IN_A_STEP, READ, Stream, Wire};

/// The smallest body that is spliced. For less, a read and a write cost no more.
const LEAST: u64 = 32 << 10;

thread_local!(static PIPE: Option<(OwnedFd, OwnedFd)> = open_pipe());

fn open_pipe() -> Option<(OwnedFd, OwnedFd)> {
    let ends = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
    fcntl_setpipe_size(&ends.0, READ).ok().map(|_| ends)
}

/// Opens the pipe, which could not be done later if descriptors had run out.
pub fn prepare() {
    PIPE.with(|_| {});
}

impl Wire {
    /// Moves up to `most` bytes to a wire that has been flushed. Returns how many, which is zero at
    /// the end of the stream, or None if they must be read and written instead.
    pub fn poll_splice(
        &mut self,
        cx: &mut Context,
        to: &mut Wire,
        most: u64,
    ) -> Poll<Option<io::Result<usize>>> {
        ready!(self.poll_turn(cx));
        PIPE.with(|pipe| {
            let (Stream::Plain(source), Stream::Plain(sink), Some((out, into)), LEAST.., []) =
                (&self.stream, &to.stream, pipe, most, &self.unread[..])
            else {
                return Poll::Ready(None);
            };
            let (most, flags) = (most.min(READ as u64) as usize, SpliceFlags::NONBLOCK);
            let size = loop {
                let moved = ready!(source.poll_read_ready(cx)).and_then(|()| {
                    source.try_io(Interest::READABLE, || {
                        Ok(splice(source, None, into, None, most, flags)?)
                    })
                });
                match moved {
                    Ok(size) => break size,
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                    Err(error) => return Poll::Ready(Some(Err(error))),
                }
            };
            self.debt = (size / BYTES_IN_A_STEP) as u8;
            // If the receiver has failed, the later write of what is left reports the error.
            let mut rest = vec![0; size - splice(out, None, sink, None, size, flags).unwrap_or(0)];
            if !rest.is_empty() && rustix::io::read(out, &mut rest) != Ok(rest.len()) {
                std::process::abort(); // what is still in the pipe would reach another client
            }
            to.unsent = rest;
            Poll::Ready(Some(Ok(size)))
        })
    }
}
