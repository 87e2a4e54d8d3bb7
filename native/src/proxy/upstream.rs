//! What an exchange needs of its backend, over an HTTP/1 connection or an HTTP/2 stream.

use std::io;
use std::task::{Context, Poll};

use super::backend::Backend;
use super::http::backend::BackendConnection;
use super::http2::backend::BackendStream;
use super::refusal::Refusal;
use crate::dialling::describe;
use crate::http1::request::Request;
use crate::http1::response::{Response, ResponseParser};
use crate::http1::syntax::Malformed;
use crate::system;

/// How a backend has failed a request.
#[derive(Clone)]
pub enum Fault {
    Reset(Box<str>),
    Malformed(&'static str),
    /// The backend has been silent for `timeouts.response`.
    Timeout,
    Frozen,
    /// The backend has said that it did nothing with the request (RFC 9113 8.7).
    Unprocessed,
    /// The backend has reset one stream, as gRPC does at a deadline, or for a request that is not a
    /// call. Like an application's 5xx, that counts as an answer.
    Cancelled,
}

impl Fault {
    pub fn closed() -> Self {
        Self::Reset("connection closed".into())
    }

    pub fn refusal(&self) -> Refusal {
        match self {
            Self::Timeout | Self::Frozen => Refusal::new(504, "the backend did not answer in time"),
            Self::Reset(_) => Refusal::new(502, "the backend closed the connection"),
            Self::Malformed(_) => Refusal::new(502, "the backend's response is malformed"),
            Self::Unprocessed => Refusal::new(502, "the backend refused the request"),
            Self::Cancelled => Refusal::new(502, "the backend reset the stream"),
        }
    }
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::Reset(describe(&error).into())
    }
}

impl From<Malformed> for Fault {
    fn from(error: Malformed) -> Self {
        Self::Malformed(error.reason)
    }
}

pub enum Upstream {
    Http1(Box<BackendConnection>),
    Http2(Box<BackendStream>),
}

macro_rules! either {
    ($upstream:expr, $name:ident => $call:expr) => {
        match $upstream {
            Upstream::Http1($name) => $call,
            Upstream::Http2($name) => $call,
        }
    };
}

impl Upstream {
    /// `head` has no blank line. `body` is as much as has come, and may be all.
    pub fn send_request(
        &mut self,
        cx: &mut Context,
        (request, head): (&Request, &[u8]),
        body: &[u8],
        is_all: bool,
    ) -> Result<(), Refusal> {
        match self {
            Self::Http1(connection) => connection.send_request(cx, request, head, body, is_all),
            Self::Http2(stream) => stream.send_request(request, head, body, is_all)?,
        }
        Ok(())
    }

    pub fn send_body(&mut self, cx: &mut Context, data: &[u8], is_last: bool) {
        either!(self, it => it.send_body(cx, data, is_last));
    }

    /// Pending for as long as the backend is not taking what we send. A failed write is reported by
    /// the next read, since the backend may have answered first.
    pub fn poll_flush(&mut self, cx: &mut Context) -> Poll<()> {
        either!(self, it => it.poll_flush(cx))
    }

    pub fn poll_head(
        &mut self,
        cx: &mut Context,
        parser: &ResponseParser,
    ) -> Poll<Result<Response, Fault>> {
        either!(self, it => it.poll_head(cx, parser))
    }

    /// As much of the body as came with the head.
    pub fn take_body(&mut self, cx: &mut Context, into: &mut [u8]) -> Result<usize, Fault> {
        either!(self, it => it.take_body(cx, into))
    }

    /// Reads more of the body, and returns its size. That may be zero, as when only the body's end
    /// has come.
    pub fn poll_body(&mut self, cx: &mut Context, into: &mut [u8]) -> Poll<Result<usize, Fault>> {
        either!(self, it => it.poll_body(cx, into))
    }

    /// The trailer lines, which may be empty. None until the body has ended.
    pub fn trailers(&self) -> Option<&[u8]> {
        either!(self, it => it.trailers())
    }

    /// Whether a byte of the response has come.
    pub fn has_answered(&self) -> bool {
        either!(self, it => it.has_answered)
    }

    /// Whether its connection had served a request before this one.
    pub fn is_reused(&self) -> bool {
        either!(self, it => it.is_reused)
    }

    pub fn has_vanished(&self, seconds: f64) -> bool {
        match self {
            Self::Http1(connection) => system::has_vanished(connection.wire.socket(), seconds),
            Self::Http2(stream) => system::has_vanished(stream.wire().socket(), seconds),
        }
    }

    /// Keeps further requests off this connection, because its backend has fallen silent.
    pub fn distrust(self, backend: &Backend, is_frozen: bool) {
        match self {
            // Without a reset, the kernel would go on sending to the frozen backend.
            Self::Http1(connection) => connection.wire.reset_on_close(is_frozen),
            Self::Http2(stream) => backend.multiplexers.remove(&stream),
        }
    }
}
