//! The body that comes in on a stream, and the one that goes out, each under flow control.

use std::task::{Context, Poll, ready};

use bytes::Bytes;
use h2::{RecvStream, SendStream};

use super::heads;
use crate::proxy::client::Piece;

/// An incoming body. The window opens only as the body is read, so a slow reader holds back only
/// this stream.
pub struct Inflow {
    stream: RecvStream,
    /// What has come, and has yet to be read.
    unread: Vec<u8>,
    /// What follows the unread bytes, once the stream has ended: the trailer lines, or an error.
    end: Option<Result<Vec<u8>, h2::Error>>,
}

impl Inflow {
    pub fn new(stream: RecvStream) -> Self {
        let end = stream.is_end_stream().then(|| Ok(Vec::new()));
        Self { stream, unread: Vec::new(), end }
    }

    /// The trailer lines, which may be empty. None until all of the body has been read.
    pub fn trailers(&self) -> Option<&[u8]> {
        self.end.as_ref().filter(|_| self.unread.is_empty())?.as_deref().ok()
    }

    /// Moves the frames that have arrived out of the crate, where each takes hundreds of bytes
    /// however small it is. So a stream that is not being read holds no more memory than its
    /// window.
    pub fn gather(&mut self, cx: &mut Context) {
        while self.end.is_none()
            && let Poll::Ready(frame) = self.stream.poll_data(cx)
        {
            match frame {
                Some(Ok(data)) => self.unread.extend_from_slice(&data),
                Some(Err(error)) => self.end = Some(Err(error)),
                None => {
                    let Poll::Ready(sent) = self.stream.poll_trailers(cx) else { return };
                    self.end =
                        Some(sent.map(|sent| heads::trailer_lines(&sent.unwrap_or_default())));
                }
            }
        }
    }

    /// Reads as much as has come and fits, and returns its size. That may be zero, as when only the
    /// body's end has come.
    pub fn poll_read(
        &mut self,
        cx: &mut Context,
        into: &mut [u8],
    ) -> Poll<Result<usize, h2::Error>> {
        match self.take(cx, into) {
            0 if self.trailers().is_none() => {
                self.end.take().map_or(Poll::Pending, |end| Poll::Ready(end.map(|_| 0)))
            }
            size => Poll::Ready(Ok(size)),
        }
    }

    /// Like `poll_read`, but never waits, and leaves any error for the next `poll_read`.
    pub fn take(&mut self, cx: &mut Context, into: &mut [u8]) -> usize {
        self.gather(cx);
        let size = self.unread.len().min(into.len());
        if size > 0 {
            into[..size].copy_from_slice(&self.unread[..size]);
            self.unread = self.unread[size..].to_vec();
            // This fails if the stream has been reset.
            let _ = self.stream.flow_control().release_capacity(size);
        }
        size
    }
}

/// An outgoing body. The crate is given no more than the window allows, because it would buffer any
/// amount.
pub struct Outflow {
    pub stream: SendStream<Bytes>,
    unsent: Bytes,
    /// The trailer lines, which follow `unsent` and end the stream.
    trailers: Option<Vec<u8>>,
}

impl Outflow {
    pub fn new(stream: SendStream<Bytes>) -> Self {
        Self { stream, unsent: Bytes::new(), trailers: None }
    }

    /// Keeps data for the next `poll_flush` to send.
    pub fn queue(&mut self, piece: Piece) {
        self.unsent = [&self.unsent, piece.data].concat().into();
        self.trailers = piece.trailers.map(Vec::from);
    }

    pub fn backlog(&self) -> usize {
        self.unsent.len()
    }

    /// Sends what is queued. Returns false if the stream has been reset.
    pub fn poll_flush(&mut self, cx: &mut Context) -> Poll<bool> {
        while !self.unsent.is_empty() {
            self.stream.reserve_capacity(self.unsent.len());
            let room = match self.stream.capacity() {
                0 => ready!(self.stream.poll_capacity(cx)).and_then(Result::ok),
                room => Some(room),
            };
            let Some(room) = room else { return Poll::Ready(self.give_up()) };
            let piece = self.unsent.split_to(room.min(self.unsent.len()));
            let is_last =
                self.unsent.is_empty() && self.trailers.take_if(|it| it.is_empty()).is_some();
            if self.stream.send_data(piece, is_last).is_err() {
                return Poll::Ready(self.give_up());
            }
        }
        Poll::Ready(match self.trailers.take() {
            Some(lines) if lines.is_empty() => self.stream.send_data(Bytes::new(), true).is_ok(),
            Some(lines) => self.stream.send_trailers(heads::header_map(lines.into())).is_ok(),
            None => true,
        })
    }

    fn give_up(&mut self) -> bool {
        (self.unsent, self.trailers) = (Bytes::new(), None);
        false
    }
}
