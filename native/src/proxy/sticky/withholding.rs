//! Whether a client that has our cookie would have left it out of a request.
//!
//! Such a request looks like a new client's. Answering it with a new cookie would move the client
//! to another backend for good, so it gets none.

use std::cell::RefCell;
use std::collections::HashSet;

use indexmap::IndexSet;

use crate::http1::request::{Request, is_scheme};
use crate::ipc::snapshot::SameSite;
use crate::routing::clients::parse_ip;
use crate::text::Text;

const MOST_HOSTS: usize = 1024;
const LONGEST_HOST: usize = 253;

/// The host in lower case, with no brackets, port or final dot. A path may follow the authority.
fn host_in(authority: &[u8]) -> Vec<u8> {
    let authority = authority.before(b'/').before(b'?').before(b'#');
    let address = authority.parts(b'@').next_back().unwrap_or_default();
    let host = match address.split_at_first(b'[') {
        Some((_, bracketed)) => bracketed.split_at_first(b']').unwrap_or_default().0,
        None => address.before(b':'),
    };
    host.without_final(b'.').to_ascii_lowercase()
}

/// Whether a page made the request, rather than a typed address, a bookmark or a program.
pub fn comes_from_a_page(request: &Request) -> bool {
    request.header("sec-fetch-site").is_some_and(|said| !said.is("none"))
        || request.has("referer")
        || request.has("origin")
}

pub fn by_same_site(same_site: SameSite, request: &Request) -> bool {
    match same_site {
        SameSite::None => false,
        SameSite::Strict => {
            // A link from an HTTPS page to a plain HTTP one sends no header that says where it came
            // from. The only sign is a browser that opens a page with the site's other cookies, but
            // without ours.
            let is_untold = !request.has("sec-fetch-site") && !comes_from_a_page(request);
            let is_returning = request.has("cookie") && request.has("upgrade-insecure-requests");
            (is_untold && is_returning) || is_cross_site(request)
        }
        // Lax lets a cookie go with a page that a link opens.
        SameSite::Lax => {
            let destination = request.header("sec-fetch-dest");
            let is_page = destination.map_or(!request.has("origin"), |said| said.is("document"));
            let is_safe = matches!(request.method(), b"GET" | b"HEAD" | b"OPTIONS" | b"TRACE");
            !(is_page && is_safe) && is_cross_site(request)
        }
    }
}

/// Browsers send Sec-Fetch-Site only over HTTPS and to localhost. Elsewhere we judge by Origin or
/// Referer.
fn is_cross_site(request: &Request) -> bool {
    if let Some(said) = request.header("sec-fetch-site") {
        return said.is("cross-site");
    }
    let mut urls = ["origin", "referer"].into_iter().filter_map(|name| request.header(name));
    let Some(url) = urls.find(|url| !url.is_empty()) else { return false };
    let after_scheme = url.split_at_first(b':').filter(|it| is_scheme(it.0)).map_or(url, |x| x.1);
    let origin = host_in(after_scheme.strip_prefix(b"//").unwrap_or_default());
    // A proxy in front may have replaced the Host that the client asked for.
    let forwarded = request.header("x-forwarded-host").unwrap_or_default().before(b',');
    let hosts = [request.host(), forwarded].map(host_in);
    !hosts.iter().any(|host| !host.is_empty() && site(host) == site(&origin))
}

/// The host's last two labels. This mistakes two sites under co.uk for one, but never one site for
/// two.
fn site(host: &[u8]) -> &[u8] {
    let dot = memchr::memrchr_iter(b'.', host).nth(1).filter(|_| parse_ip(host).is_none());
    dot.map_or(host, |at| &host[at + 1..])
}

/// The hosts whose clients may have a Secure cookie of ours, which they do not send over plain
/// HTTP.
#[derive(Default)]
pub struct SecureHosts {
    /// The names in our certificates.
    pub certified: RefCell<HashSet<Vec<u8>>>,
    seen: RefCell<IndexSet<Vec<u8>>>,
}

impl SecureHosts {
    pub fn add(&self, request: &Request) {
        let (host, mut seen) = (host_in(request.host()), self.seen.borrow_mut());
        if host.len() <= LONGEST_HOST && seen.insert(host) && seen.len() > MOST_HOSTS {
            seen.shift_remove_index(0);
        }
    }

    pub fn has(&self, request: &Request) -> bool {
        let (host, certified) = (host_in(request.host()), self.certified.borrow());
        let wildcard = [b"*.", host.split_at_first(b'.').unwrap_or_default().1].concat();
        self.seen.borrow().contains(&host)
            || certified.contains(&host)
            || certified.contains(&wildcard)
    }
}
