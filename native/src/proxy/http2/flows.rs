//! The body that comes in on a stream, and the one that goes out, each under flow control.

use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use h2::{RecvStream, SendStream};

use super::heads;
use crate::proxy::client::Piece;

/// Its window opens only as it is read, so a sender is held back as far as its own stream.
pub struct Inflow {
    stream: RecvStream,
    /// Of the last frame.
    rest: Bytes,
    /// It came behind some data, which was given out first.
    error: Option<h2::Error>,
    /// Header lines. None until the body has ended.
    pub trailers: Option<Vec<u8>>,
}

impl Inflow {
    pub fn new(stream: RecvStream) -> Self {
        let trailers = stream.is_end_stream().then(Vec::new);
        Self { stream, rest: Bytes::new(), error: None, trailers }
    }

    /// All that has come and that fits. It may be nothing, as when only the end has come.
    pub fn poll_read(
        &mut self,
        cx: &mut Context,
        into: &mut [u8],
    ) -> Poll<Result<usize, h2::Error>> {
        match self.take(cx, into) {
            0 if self.trailers.is_none() => {
                self.error.take().map_or(Poll::Pending, |it| Poll::Ready(Err(it)))
            }
            size => Poll::Ready(Ok(size)),
        }
    }

    /// The same, but an error is left for the next `poll_read`.
    pub fn take(&mut self, cx: &mut Context, into: &mut [u8]) -> usize {
        let mut size = 0;
        while self.trailers.is_none() && self.error.is_none() && size < into.len() {
            if self.rest.is_empty() {
                let Poll::Ready(outcome) = self.poll_frame(cx) else { break };
                self.error = outcome.err();
            }
            let piece = self.rest.len().min(into.len() - size);
            self.rest.copy_to_slice(&mut into[size..size + piece]);
            size += piece;
        }
        if size > 0 {
            let _ = self.stream.flow_control().release_capacity(size); // it may have been reset
        }
        size
    }

    fn poll_frame(&mut self, cx: &mut Context) -> Poll<Result<(), h2::Error>> {
        match ready!(self.stream.poll_data(cx)) {
            Some(data) => self.rest = data?,
            None => {
                self.trailers = Some(heads::trailer_lines(
                    &ready!(self.stream.poll_trailers(cx))?.unwrap_or_default(),
                ))
            }
        }
        Poll::Ready(Ok(()))
    }
}

/// The crate gets no more than the window allows, as it would keep any amount.
pub struct Outflow {
    pub stream: SendStream<Bytes>,
    unsent: Bytes,
    /// They follow `unsent`, and end the stream.
    trailers: Option<Vec<u8>>,
}

impl Outflow {
    pub fn new(stream: SendStream<Bytes>) -> Self {
        Self { stream, unsent: Bytes::new(), trailers: None }
    }

    /// For the next `poll_flush`.
    pub fn queue(&mut self, piece: Piece) {
        self.unsent = [&self.unsent, piece.data].concat().into();
        self.trailers = piece.trailers.map(Vec::from);
    }

    pub fn backlog(&self) -> usize {
        self.unsent.len()
    }

    /// False if the stream has been reset.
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
