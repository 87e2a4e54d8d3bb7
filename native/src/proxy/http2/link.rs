//! A connection as the `h2` crate reads and writes it.
//!
//! The crate would make a system call for each frame that has data. Here the frames from one turn
//! of the event loop are gathered, and the code that polls the crate then flushes them together.

use std::cell::{Cell, RefCell};
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::alarms::monotonic;
use crate::proxy::wire::Wire;

/// Bytes that are gathered for one write.
const MOST_GATHERED: usize = 128 << 10;
const USUALLY_GATHERED: usize = 32 << 10;
const PREFACE_SIZE: usize = 24;
// The limit on a client's frames that carry no request or data: a burst, and then a rate.
const MOST_IDLE_FRAMES: f64 = 1000.0;
const IDLE_FRAMES_A_SECOND: f64 = 100.0;
// Types of frame (RFC 9113 6).
const DATA: u8 = 0;
const HEADERS: u8 = 1;
const WINDOW_UPDATE: u8 = 8;
const CONTINUATION: u8 = 9;
const END_STREAM: u8 = 1;

/// Limits a client's resets, pings, settings and the like, which cost us work but cost the client
/// almost nothing.
#[derive(Default)]
pub struct Allowance {
    spent: Cell<f64>,
    as_of: Cell<f64>,
}

impl Allowance {
    fn spend(&self) {
        let now = monotonic();
        let regained = (now - self.as_of.replace(now)) * IDLE_FRAMES_A_SECOND;
        self.spent.set((self.spent.get() - regained).max(0.0) + 1.0);
    }

    /// Refunds one frame, because a piece of a body has been passed on. gRPC measures its window
    /// with a ping for each piece.
    pub fn credit(&self) {
        self.spent.set(self.spent.get() - 1.0);
    }

    pub fn is_exceeded(&self) -> bool {
        self.spent.get() > MOST_IDLE_FRAMES
    }
}

/// Scans the headers of the frames that a client sends, to charge its allowance. Payloads are
/// skipped.
struct Frames {
    allowance: Rc<Allowance>,
    /// Bytes until the next frame begins.
    left: usize,
    /// As much of the next frame's header as has come.
    header: Vec<u8>,
}

impl Frames {
    fn follow(&mut self, mut data: &[u8]) {
        while let Some(rest) = data.get(self.left..) {
            let (piece, rest) = rest.split_at(rest.len().min(9 - self.header.len()));
            self.header.extend_from_slice(piece);
            let [high, middle, low, kind, flags, _, _, _, _] = self.header[..] else {
                return self.left = 0;
            };
            (self.left, data) = (u32::from_be_bytes([0, high, middle, low]) as usize, rest);
            self.header.clear();
            match kind {
                DATA if self.left > 0 || flags & END_STREAM != 0 => {}
                HEADERS | CONTINUATION | WINDOW_UPDATE => {}
                _ => self.allowance.spend(),
            }
        }
        self.left -= data.len();
    }
}

pub struct Link {
    wire: Rc<RefCell<Wire>>,
    frames: Option<Frames>,
}

impl Link {
    /// `allowance` is None for a connection to a backend.
    pub fn new(wire: Rc<RefCell<Wire>>, allowance: Option<Rc<Allowance>>) -> Self {
        Self {
            wire,
            frames: allowance.map(|allowance| Frames {
                allowance,
                left: PREFACE_SIZE,
                header: Vec::new(),
            }),
        }
    }

    fn poll_gather(&self, cx: &mut Context, pieces: &[IoSlice]) -> Poll<io::Result<usize>> {
        let mut wire = self.wire.borrow_mut();
        if wire.queued() >= MOST_GATHERED {
            ready!(wire.poll_flush(cx))?;
        }
        wire.reserve(USUALLY_GATHERED);
        pieces.iter().for_each(|piece| wire.queue(&[piece]));
        Poll::Ready(Ok(pieces.iter().map(|piece| piece.len()).sum()))
    }
}

impl AsyncRead for Link {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        into: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        if self.frames.as_ref().is_some_and(|frames| frames.allowance.is_exceeded()) {
            return Poll::Pending; // whoever polls us is about to end the connection
        }
        crate::proxy::wire::with_buffer(|buffer| {
            let most = into.remaining().min(buffer.len());
            let size = ready!(self.wire.borrow_mut().poll_read(cx, &mut buffer[..most]))?;
            self.frames.iter_mut().for_each(|frames| frames.follow(&buffer[..size]));
            into.put_slice(&buffer[..size]);
            Poll::Ready(Ok(()))
        })
    }
}

impl AsyncWrite for Link {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, data: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_gather(cx, &[IoSlice::new(data)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context,
        pieces: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        self.poll_gather(cx, pieces)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_frames_are_counted_wherever_reads_end() {
        let (ping, data) = (b"\0\0\x08\x06\0\0\0\0\0pingping", b"\0\0\x03\0\0\0\0\0\x01abc");
        let sent = [&[0; PREFACE_SIZE][..], ping, data, ping, b"\0\0\0\0\0\0\0\0\x01"].concat();
        for size in 1..=sent.len() {
            let allowance = Rc::new(Allowance::default());
            let mut frames =
                Frames { allowance: allowance.clone(), left: PREFACE_SIZE, header: Vec::new() };
            sent.chunks(size).for_each(|piece| frames.follow(piece));
            assert_eq!((frames.left, frames.header.len()), (0, 0));
            assert!((1.0..=3.0).contains(&allowance.spent.get()));
        }
    }
}
