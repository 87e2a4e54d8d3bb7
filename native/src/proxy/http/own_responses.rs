//! The responses that we make ourselves. Over HTTP/1 each ends its connection.

use std::time::SystemTime;

use percent_encoding::{CONTROLS, utf8_percent_encode};

use super::forwarding::Sender;
use super::rewriting::Rewrite;
use crate::http1::request::Request;
use crate::http1::syntax::{self, push_field};
use crate::proxy::access_log;
use crate::proxy::refusal::{Detail, Refusal};
use crate::proxy::shared::Shared;
use crate::text::{self, Text};

pub struct OwnResponse {
    pub status: u16,
    /// The head, without its blank line.
    pub head: Vec<u8>,
    pub body: Vec<u8>,
}

/// The properties of a request that decide the form of our response.
#[derive(Clone, Copy, Default)]
pub struct Asker {
    pub is_grpc: bool,
    pub wants_html: bool,
    pub wants_no_body: bool,
}

impl Asker {
    pub fn of(request: &Request) -> Self {
        let wants_html = request.headers("accept").any(accepts_html);
        Self { is_grpc: request.is_grpc(), wants_html, wants_no_body: request.method() == b"HEAD" }
    }
}

/// Counts, logs and answers a refusal that comes before any route is chosen.
pub fn reject(
    shared: &Shared,
    sender: &Sender,
    refusal: &Refusal,
    asker: Asker,
) -> Box<OwnResponse> {
    let routes = shared.routes();
    let (policy, trusted) = (&routes.setup.policies[0], &routes.setup.trusted);
    let rewrite = Rewrite::new(policy, None, sender, sender.identity, trusted);
    shared.row.count_request(refusal.status, None);
    if policy.access_log {
        access_log::rejection(sender.identity.address, refusal, &rewrite.request_id);
    }
    render(refusal, asker, &rewrite, "", routes.setup.page_of(policy))
}

pub fn render(
    refusal: &Refusal,
    Asker { is_grpc, wants_html, wants_no_body }: Asker,
    rewrite: &Rewrite,
    backend: &str,
    page: Option<&[u8]>,
) -> Box<OwnResponse> {
    let page =
        page.filter(|page| !page.is_empty() && wants_html && (502..=504).contains(&refusal.status));
    let mut body = page.map_or_else(|| format!("{}\n", refusal.reason).into(), <[u8]>::to_vec);
    let status = if is_grpc { 200 } else { refusal.status };

    let (mut head, edits) = (
        format!("HTTP/1.1 {status} {}\r\n", phrase(status)).into_bytes(),
        &rewrite.policy.response_headers,
    );
    push_field(&mut head, b"Date", httpdate::fmt_http_date(SystemTime::now()).as_bytes());
    if is_grpc {
        push_field(&mut head, b"Content-Type", b"application/grpc");
        head.extend(grpc_status(refusal));
    } else {
        let kind = if page.is_some() { "html" } else { "plain" };
        head.extend(
            format!(
                "Content-Type: text/{kind}; charset=utf-8\r\nContent-Length: {}\r\n",
                body.len()
            )
            .bytes(),
        );
    }
    push_field(&mut head, b"Connection", b"close");
    match &refusal.detail {
        Detail::Overload(_, seconds) => {
            push_field(&mut head, b"Retry-After", seconds.to_string().as_bytes())
        }
        Detail::Location(location) => push_field(&mut head, b"Location", location),
        Detail::Guard(_) | Detail::None => {}
    }
    syntax::retain_fields(&mut head, |name| !edits.removes(name));
    edits.add.iter().for_each(|(name, value)| push_field(&mut head, name, value));
    rewrite.push_response_fields(&mut head, backend);
    if page.is_some() {
        // The error page must not be cached. A route's own Cache-Control is meant for its backends'
        // responses.
        syntax::retain_fields(&mut head, |name| !name.is("cache-control"));
        push_field(&mut head, b"Cache-Control", b"no-store");
    }
    if is_grpc || wants_no_body {
        body.clear();
    }
    Box::new(OwnResponse { status, head, body })
}

/// The header lines in which a gRPC client looks for the outcome of its call.
pub fn grpc_status(refusal: &Refusal) -> Vec<u8> {
    let code = match refusal.status {
        408 | 504 => 4,       // DEADLINE_EXCEEDED
        403 => 7,             // PERMISSION_DENIED
        413 | 429 | 431 => 8, // RESOURCE_EXHAUSTED
        404 | 501 => 12,      // UNIMPLEMENTED
        502 | 503 => 14,      // UNAVAILABLE
        _ => 13,              // INTERNAL
    };
    format!(
        "grpc-status: {code}\r\ngrpc-message: {}\r\n",
        utf8_percent_encode(refusal.reason, CONTROLS)
    )
    .into()
}

/// Programs send */*, so only an explicit text/html counts, and not if its weight is zero
/// (RFC 9110 12.4.2).
fn accepts_html(accept: &[u8]) -> bool {
    let is_zero =
        |parameter: &[u8]| parameter.trimmed().after_word("q=").and_then(text::parse) == Some(0.0);
    accept.parts(b',').any(|range| {
        range.before(b';').trimmed().is("text/html") && !range.parts(b';').any(is_zero)
    })
}

fn phrase(status: u16) -> &'static str {
    http::StatusCode::from_u16(status)
        .ok()
        .and_then(|status| status.canonical_reason())
        .unwrap_or_default()
}
