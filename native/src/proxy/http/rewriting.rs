//! The edits to heads that differ for each request: computed headers, and a stripped prefix.

use std::borrow::Cow;

use super::forwarding::{Identity, Sender};
use super::locations::Asked;
use crate::http1::request::Request;
use crate::http1::syntax::{self, push_field};
use crate::ipc::snapshot::{Policy, Source};
use crate::routing::clients::{Networks, format_ip};
use crate::text::{Text, append};

// A trusted proxy may have passed these values on from its client, so each is used only if it is
// well formed.

fn is_request_id(text: &[u8]) -> bool {
    (1..=200).contains(&text.len()) && text.iter().all(u8::is_ascii_graphic)
}

fn is_prefix(text: &[u8]) -> bool {
    let is_allowed = |byte: &u8| byte.is_ascii_graphic() && !b"\\?#,".contains(byte);
    let is_segment = |segment: &[u8]| !segment.is_empty() && segment.iter().all(is_allowed);
    text.strip_prefix(b"/").is_some_and(|rest| rest.parts(b'/').all(is_segment))
}

fn is_host(text: &[u8]) -> bool {
    (1..=260).contains(&text.len())
        && text.iter().all(|x| x.is_ascii_alphanumeric() || b"_.:[]-".contains(x))
}

pub struct Rewrite<'a> {
    pub policy: &'a Policy,
    pub client: Identity,
    /// Empty unless the policy gives each request an id.
    pub request_id: Vec<u8>,
    /// None if the request was refused before it could be forwarded, as when it is malformed.
    request: Option<&'a Request>,
    prefix: &'a [u8],
    sender: &'a Sender,
    trusted: &'a Networks,
}

impl<'a> Rewrite<'a> {
    /// `known` is the request, with the prefix to strip from it.
    pub fn new(
        policy: &'a Policy,
        known: Option<(&'a Request, &'a str)>,
        sender: &'a Sender,
        client: Identity,
        trusted: &'a Networks,
    ) -> Self {
        let (request, prefix) = (known.map(|it| it.0), known.map_or("", |it| it.1).as_bytes());
        let mut rewrite =
            Self { policy, client, request_id: Vec::new(), request, prefix, sender, trusted };
        if policy.request_id {
            rewrite.request_id = match rewrite.believed("x-request-id") {
                theirs if is_request_id(theirs) => theirs.into(),
                _ => format!("{:032x}", fastrand::u128(..)).into(),
            };
        }
        rewrite
    }

    /// A header, if the sender is trusted.
    fn believed(&self, name: &str) -> &'a [u8] {
        let request = self.request.filter(|_| self.trusted.contains(self.sender.identity.address));
        request.and_then(|request| request.header(name)).unwrap_or_default()
    }

    fn first_believed(&self, name: &str) -> &'a [u8] {
        self.believed(name).before(b',').trimmed()
    }

    /// The whole prefix that the client used: any that a trusted proxy in front has stripped, and
    /// then the route's.
    pub fn whole_prefix(&self) -> Vec<u8> {
        let outer = self.first_believed("x-forwarded-prefix").without_final(b'/');
        [if is_prefix(outer) { outer } else { b"" }, self.prefix].concat()
    }

    pub fn request_head<'h>(&self, head: &'h [u8], backend: &str) -> Cow<'h, [u8]> {
        let mut head = Cow::from(head);
        if !self.prefix.is_empty()
            && let Some((method, target)) = head.split_at_first(b' ')
            && let Some(rest) = target.strip_prefix(self.prefix)
        {
            head = [method, b" /", rest.strip_prefix(b"/").unwrap_or(rest)].concat().into();
        }
        for (name, source) in &self.policy.request_headers.computed {
            push_field(head.to_mut(), name, &self.value(*source, backend));
        }
        head
    }

    /// `sent` is the head of the request, as it was given to `request_head`.
    pub fn response_head(&self, head: &mut Vec<u8>, sent: &[u8], backend: &str) {
        if !self.prefix.is_empty() && syntax::values(head, "location").next().is_some() {
            let (sent, mut located) = (self.request_head(sent, backend), Vec::new());
            let asked = Asked {
                prefix: &self.whole_prefix(),
                public: self.host(),
                internal: syntax::values(&sent, "host").next().unwrap_or_default(),
                https: self.client.https,
                is_at_prefix: self.request.is_some_and(|request| request.path() == self.prefix),
            };
            for line in syntax::lines(head) {
                let location = line.after_word("location:").map(Text::trimmed_start);
                let restored = location.map(|location| asked.restored(location.trimmed()));
                let start = &line[..line.len() - location.map_or(0, <[u8]>::len)];
                append(&mut located, &[start, &restored.unwrap_or_default(), b"\r\n"]);
            }
            *head = located;
        }
        self.push_response_fields(head, backend);
    }

    /// The computed response headers. One with no value is left out, as the backend's name is if no
    /// backend was chosen.
    pub fn push_response_fields(&self, head: &mut Vec<u8>, backend: &str) {
        for (name, source) in &self.policy.response_headers.computed {
            if let value @ [_, ..] = &self.value(*source, backend)[..] {
                push_field(head, name, value);
            }
        }
    }

    fn value(&self, source: Source, backend: &str) -> Vec<u8> {
        match source {
            Source::RequestId => self.request_id.clone(),
            Source::Client => format_ip(self.client.address),
            Source::Scheme => self.client.scheme().into(),
            Source::Host => self.host().into(),
            Source::Port => match self.first_believed("x-forwarded-port") {
                theirs if theirs.is_number() && theirs.len() <= 5 => theirs.into(),
                _ => self.sender.port.to_string().into(),
            },
            Source::Backend => backend.into(),
            Source::Prefix => self.whole_prefix(),
            Source::Forwarded => self.forwarded(),
        }
    }

    /// The host that this request names, ignoring X-Forwarded-Host.
    pub fn own_host(&self) -> &'a [u8] {
        self.request.map(|request| self.sender.host_of(request)).unwrap_or_default()
    }

    /// The host that the client asked for, which a trusted proxy gives in X-Forwarded-Host.
    fn host(&self) -> &'a [u8] {
        Some(self.first_believed("x-forwarded-host"))
            .filter(|it| is_host(it))
            .unwrap_or_else(|| self.own_host())
    }

    /// A Forwarded header with one element, for the client (RFC 7239 4). A value that may have a
    /// colon is quoted.
    fn forwarded(&self) -> Vec<u8> {
        let (ip, host) = (format_ip(self.client.address), self.host());
        let mut element = if self.client.address.is_ipv6() {
            [b"for=\"[", &ip[..], b"]\""].concat()
        } else {
            [b"for=", &ip[..]].concat()
        };
        if is_host(host) {
            append(&mut element, &[b";host=\"", host, b"\""]);
        }
        append(&mut element, &[b";proto=", self.client.scheme()]);
        element
    }
}
