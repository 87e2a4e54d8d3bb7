//! Putting a stripped prefix back on a Location header, for a backend that does not know of the
//! prefix.

use crate::http1::request::is_scheme;
use crate::text::Text;

pub struct Asked<'a> {
    pub prefix: &'a [u8],
    /// The host that the client asked for.
    pub public: &'a [u8],
    /// The Host that the backend was sent.
    pub internal: &'a [u8],
    pub https: bool,
    /// The client asked for the prefix with no slash.
    pub is_at_prefix: bool,
}

impl Asked<'_> {
    pub fn restored(&self, location: &[u8]) -> Vec<u8> {
        // RFC 3986, appendix B.
        let (scheme, rest) =
            location.split_at_first(b':').filter(|it| is_scheme(it.0)).unwrap_or((b"", location));
        let (rest, query) = rest.split_at(memchr::memchr2(b'?', b'#', rest).unwrap_or(rest.len()));
        let Some(rest) = rest.strip_prefix(b"//") else {
            return match rest {
                [b'/', ..] if scheme.is_empty() => [&self.under_prefix(rest), query].concat(),
                // A relative path is resolved against the client's URL. If that URL is the prefix
                // with no final slash, the prefix would be lost.
                [_, ..] if scheme.is_empty() && self.is_at_prefix => {
                    [self.prefix, b"/", location].concat()
                }
                _ => location.into(),
            };
        };
        if !(scheme.is_empty() || scheme.is("http") || scheme.is("https")) {
            return location.into();
        }
        let (authority, path) = rest.split_at(rest.before(b'/').len());
        let path = self.under_prefix(if path.is_empty() { b"/" } else { path });
        if site(authority).eq_ignore_ascii_case(site(self.public)) {
            // A backend that does not know of the prefix does not know of our TLS either.
            let scheme = if self.https && !scheme.is_empty() { b"https" } else { scheme };
            [scheme, if scheme.is_empty() { b"//" } else { b"://" }, authority, &path, query]
                .concat()
        } else if site(authority).eq_ignore_ascii_case(site(self.internal)) {
            [&path, query].concat()
        } else {
            location.into()
        }
    }

    fn under_prefix(&self, path: &[u8]) -> Vec<u8> {
        let has_it = matches!(path.strip_prefix(self.prefix), Some([] | [b'/', ..]));
        [if has_it { b"" } else { self.prefix }, path].concat()
    }
}

/// The authority without a default port or a final dot.
fn site(authority: &[u8]) -> &[u8] {
    let mut shorter =
        [":80", ":443", ":"].iter().filter_map(|port| authority.strip_suffix(port.as_bytes()));
    shorter.next().unwrap_or(authority).without_final(b'.')
}
