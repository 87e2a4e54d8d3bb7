//! One client's HTTP/1 connection: requests come in, one at a time, and responses go out.

use std::future::poll_fn;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::backend::PrivateConnections;
use super::forwarding::Sender;
use super::own_responses::{self, Asker, OwnResponse};
use crate::alarms::{Alarm, monotonic};
use crate::http1::chunks::{self, BodyReader};
use crate::http1::request::{self, NO_HTTP2, Request, TOO_LARGE, Version};
use crate::http1::response::Response;
use crate::http1::syntax::{self, Length, Malformed};

use crate::proxy::admission::Counted;
use crate::proxy::client::{Client, Failure, Piece};
use crate::proxy::closing;
use crate::proxy::exchange::{self, Ending};
use crate::proxy::listener::Accepted;
use crate::proxy::refusal::Refusal;
use crate::proxy::shared::{Phase, Shared};
use crate::proxy::wire::Wire;
use crate::proxy::{http2, tunnel};

/// Bytes of pipelined requests, past which no more is read.
const MOST_AHEAD: usize = 16_384;
/// At a stop, a client that was heard from this recently may have a request on the way.
const STOPPING_IDLE: f64 = 0.5;
/// How long to wait for a refused client's request, whose Accept header says whether to send the
/// error page.
const ACCEPT_WITHIN: Duration = Duration::from_secs(1);
const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n";

enum Next {
    /// A request, with as much of its body as came with the head.
    Request(Request, Vec<u8>),
    Http2,
    End,
}

struct ClientConnection<'a> {
    shared: &'static Shared,
    wire: &'a mut Wire,
    sender: &'a Sender,
    /// The body of the current request.
    body: BodyReader,
    private: PrivateConnections,
    keep_alive: bool,
    is_chunking: bool,
    /// Only a close will end the present response.
    until_close: bool,
}

pub async fn serve(shared: &'static Shared, mut accepted: Accepted) {
    let alarm = Alarm::new().await;
    let mut client = ClientConnection::new(shared, &mut accepted.wire, &accepted.sender);
    let mut is_first = true;
    let ending = loop {
        let (request, body) = match client.next_request(&alarm, std::mem::take(&mut is_first)).await
        {
            Ok(Next::Request(request, body)) => (request, body),
            Ok(Next::Http2) => return http2::client::spawn(shared, accepted, None),
            Ok(Next::End) => break Ending::Gone,
            Err(refusal) => {
                break Ending::Refused(own_responses::reject(
                    shared,
                    client.sender,
                    &refusal,
                    Asker::default(),
                ));
            }
        };
        match exchange::serve(shared, (&mut client, &accepted.sender), &alarm, &request, body).await
        {
            Ending::Finished if client.keep_alive => {}
            ending => break ending,
        }
        if !closing::flush(shared, client.wire, &alarm).await {
            break Ending::Dropped;
        }
    };

    let (until_close, has_more) =
        (client.until_close, client.is_uploading() || !client.wire.unread.is_empty());
    drop(client);
    let wire = &mut accepted.wire;
    match ending {
        Ending::Switched(switch) => {
            wire.queue(&[&switch.head]);
            tunnel::spawn(shared, [accepted.wire, switch.far], switch.owner, accepted.seat, false);
        }
        Ending::Refused(response) => refuse(shared, wire, &response, &alarm).await,
        Ending::Finished if has_more => closing::linger(shared, wire, &alarm, until_close).await,
        Ending::Finished => closing::hang_up(shared, wire, &alarm, until_close).await,
        // If a close would mark the end of the body, only a reset shows that it was cut.
        Ending::Cut(_) | Ending::Gone if !until_close => {
            closing::hang_up(shared, wire, &alarm, false).await
        }
        Ending::Cut(_) | Ending::Gone | Ending::Dropped => wire.reset_on_close(true),
    }
}

/// Tells a client why its connection is refused.
pub async fn turn_away(
    shared: &'static Shared,
    mut accepted: Accepted,
    refusal: Refusal,
    counted: Counted,
) {
    let (alarm, routes) = (Alarm::new().await, shared.routes());
    let (mut asker, Accepted { wire, sender, .. }) = (Asker::default(), &mut accepted);
    if refusal.status == 503 && routes.setup.page_of(&routes.setup.policies[0]).is_some() {
        let mut client = ClientConnection::new(shared, wire, sender);
        let next = tokio::time::timeout(ACCEPT_WITHIN, client.next_request(&alarm, true)).await;
        match next {
            Ok(Ok(Next::Request(request, _))) => asker = Asker::of(&request),
            Ok(Ok(Next::Http2)) => {
                return http2::client::spawn(shared, accepted, Some((refusal, counted)));
            }
            _ => {}
        }
    }
    refuse(shared, wire, &own_responses::reject(shared, sender, &refusal, asker), &alarm).await;
}

async fn refuse(shared: &Shared, wire: &mut Wire, response: &OwnResponse, alarm: &Alarm) {
    wire.queue(&[&response.head, b"\r\n", &response.body]);
    closing::linger(shared, wire, alarm, false).await;
}

/// How far the reading of a head has come.
#[derive(Default)]
struct Progress {
    searched: usize,
    blank_bytes: usize,
    began: Option<f64>,
}

impl<'a> ClientConnection<'a> {
    fn new(shared: &'static Shared, wire: &'a mut Wire, sender: &'a Sender) -> Self {
        Self {
            shared,
            wire,
            sender,
            body: BodyReader::Left(0),
            private: PrivateConnections::default(),
            keep_alive: true,
            is_chunking: false,
            until_close: false,
        }
    }

    async fn next_request(&mut self, alarm: &Alarm, is_first: bool) -> Result<Next, Refusal> {
        let (mut progress, mut idle_since) = (Progress::default(), None);
        poll_fn(|cx| {
            let (routes, phase) = (self.shared.routes(), self.shared.phase.get());
            loop {
                if let Some(next) =
                    self.take_head(&mut progress, routes.setup.head_limit, is_first)?
                {
                    return Poll::Ready(Ok(next));
                }
                match self.wire.poll_more(cx) {
                    Poll::Ready(Ok(true)) => {}
                    Poll::Ready(_) => return Poll::Ready(Ok(Next::End)),
                    Poll::Pending => break,
                }
            }
            self.private.watch(cx);
            let idle_since = *idle_since.get_or_insert_with(monotonic);
            let deadline = match (phase, progress.began) {
                (Phase::Cutting, _) => return Poll::Ready(Ok(Next::End)),
                (_, Some(began)) => began + routes.setup.head_timeout,
                (Phase::Stopping, _) => idle_since + STOPPING_IDLE.min(routes.setup.idle_timeout),
                _ => idle_since + routes.setup.idle_timeout,
            };
            if alarm.has_rung() && monotonic() >= deadline {
                let late = Refusal::new(408, "the request's head did not arrive in time");
                return Poll::Ready(progress.began.map_or(Ok(Next::End), |_| Err(late)));
            }
            alarm.set(deadline);
            Poll::Pending
        })
        .await
    }

    /// Takes the next head from the unread bytes. None until a whole head has come.
    fn take_head(
        &mut self,
        progress: &mut Progress,
        limit: usize,
        is_first: bool,
    ) -> Result<Option<Next>, Malformed> {
        let unread = &mut self.wire.unread;
        progress.blank_bytes += unread.drain(..syntax::leading_line_ends(unread)).len(); // RFC 9112 2.2
        if unread.len() == progress.searched {
            return if progress.blank_bytes > limit { Err(TOO_LARGE) } else { Ok(None) };
        }
        let Some(size) = syntax::end_of_head(unread, progress.searched) else {
            if unread.len() > limit {
                return Err(TOO_LARGE);
            }
            // The request line is checked when it begins to arrive, and again when it is complete.
            if progress.searched == 0 || memchr::memchr(b'\n', unread) >= Some(progress.searched) {
                request::check_start(unread)?;
            }
            progress.began.get_or_insert_with(monotonic);
            progress.searched = unread.len();
            return Ok(None);
        };
        if unread.starts_with(HTTP2_PREFACE) {
            if is_first && self.sender.listener.http2 {
                return Ok(Some(Next::Http2));
            }
            http2::warn_that_it_is_off();
            return Err(NO_HTTP2.into());
        }
        let head = if size == unread.len() {
            std::mem::take(unread)
        } else {
            unread.drain(..size).collect()
        };
        let request = Request::parse(head, limit)?;
        if request.named_host().is_none() {
            self.sender.local.get_or_init(|| self.wire.local_address().to_string());
        }
        // Chunk lines may not end with a bare LF, because a proxy in front that treats one
        // differently would see the body end elsewhere.
        self.body = BodyReader::new(request.length, limit, false);
        if !request.has_body() {
            return Ok(Some(Next::Request(request, Vec::new())));
        }
        let mut body = std::mem::take(&mut self.wire.unread);
        let size = self.wire.unframe(&mut self.body, &mut body)?;
        body.truncate(size);
        Ok(Some(Next::Request(request, body)))
    }

    fn write(&mut self, cx: &mut Context, head: &[u8], Piece { data, trailers }: Piece) {
        let (before, after) = if self.is_chunking {
            chunks::framing(data.len(), trailers)
        } else {
            Default::default()
        };
        self.wire.write(cx, &[head, &before, data, &after]);
    }
}

impl Client for ClientConnection<'_> {
    fn is_uploading(&self) -> bool {
        self.body.trailers().is_none()
    }

    fn poll_body(&mut self, cx: &mut Context, into: &mut [u8]) -> Poll<Result<usize, Failure>> {
        let Ok(read @ 1..) = ready!(self.wire.poll_read(cx, into)) else {
            return Poll::Ready(Err(Failure::Gone));
        };
        let malformed = |_| Refusal::new(400, "the request's body is malformed");
        Poll::Ready(Ok(self.wire.unframe(&mut self.body, &mut into[..read]).map_err(malformed)?))
    }

    /// A client that closes its sending side counts as having hung up, so that its backend is
    /// freed.
    fn watch(&mut self, cx: &mut Context) -> Result<(), Failure> {
        while !self.is_uploading() && self.wire.unread.len() <= MOST_AHEAD {
            match self.wire.poll_more(cx) {
                Poll::Ready(Ok(true)) => {}
                Poll::Ready(_) => return Err(Failure::Gone),
                Poll::Pending => break,
            }
        }
        Ok(())
    }

    fn has_hung_up(&self) -> bool {
        (self.is_uploading() || self.wire.unread.len() > MOST_AHEAD) && self.wire.has_hung_up()
    }

    fn private(&mut self) -> Option<&mut PrivateConnections> {
        Some(&mut self.private)
    }

    fn inform(&mut self, cx: &mut Context, response: Response) {
        self.wire.write(cx, &[&response.head, b"\r\n"]);
    }

    fn respond(&mut self, cx: &mut Context, asked: &Request, response: Response, first: Piece) {
        let Response { status, mut head, length, .. } = response;
        self.keep_alive =
            asked.keep_alive && !self.is_uploading() && self.shared.phase.get() < Phase::Stopping;
        if self.keep_alive && self.shared.wants_rid_of(&self.sender.listener) {
            // The client should reconnect, but not yet if a close would lose pipelined requests, or
            // a login that is tied to this connection. Such a login begins with a 401.
            self.keep_alive =
                !self.wire.unread.is_empty() || self.private.has_been_used || status == 401;
        }
        let (is_known, is_modern) =
            (matches!(length, Length::Known(_)), asked.version != Version::Http10);
        (self.is_chunking, self.until_close) = (!is_known && is_modern, !is_known && !is_modern);
        if self.is_chunking {
            head.extend_from_slice(b"Transfer-Encoding: chunked\r\n");
        } else if self.until_close {
            self.keep_alive = false;
            // Until the body is all sent, any close must be a reset, even if this process dies.
            // Otherwise a cut body would look complete.
            self.wire.reset_on_close(true);
        } else if self.keep_alive && !is_modern {
            head.extend_from_slice(b"Connection: keep-alive\r\n");
        }
        head.extend_from_slice(if self.keep_alive {
            b"\r\n"
        } else {
            b"Connection: close\r\n\r\n"
        });
        self.write(cx, &head, first);
    }

    fn send(&mut self, cx: &mut Context, piece: Piece) {
        self.write(cx, b"", piece);
    }

    fn bare_wire(&mut self) -> Option<&mut Wire> {
        (!self.is_chunking).then_some(self.wire)
    }

    fn poll_flush(&mut self, cx: &mut Context) -> Poll<Result<(), Failure>> {
        self.wire.poll_flush(cx).map_err(|_| Failure::Gone)
    }

    fn backlog(&self) -> usize {
        self.wire.backlog()
    }
}
