//! The key that a request carries, and the keys that a response issues or withdraws.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::HashSet;
use std::hash::BuildHasher;

use super::set_cookie::{self, path_matches};
use crate::http1::request::Request;
use crate::http1::response::Response;
use crate::ipc::snapshot::{KeyKind, KeySource};
use crate::routing::sources::{self, MOST_COOKIES};

const MOST_SCOPES: usize = 1024;

/// A request's keys. It has several only if several of its cookies have the same name.
pub fn read<'a>(source: Option<&KeySource>, request: Option<&'a Request>) -> Vec<Cow<'a, [u8]>> {
    let Some((source @ KeySource { name, .. }, request)) = source.zip(request) else {
        return Vec::new();
    };
    let only = match source.kind {
        KeyKind::Cookie => {
            return sources::cookie_values(request.headers("cookie"), name)
                .map(Cow::from)
                .collect();
        }
        KeyKind::Header => request.header(name).map(Cow::from),
        KeyKind::Query if source.verbatim => {
            sources::argument(request.target(), name).map(Cow::from)
        }
        KeyKind::Query => sources::parameter(request.target(), name).map(Cow::from),
        KeyKind::Path => sources::key_in_path(&source.segments, request.path()),
    };
    only.into_iter().filter(|text| !text.is_empty()).collect()
}

pub fn can_be_issued(source: &Option<KeySource>) -> bool {
    source.as_ref().is_some_and(|it| matches!(it.kind, KeyKind::Header | KeyKind::Cookie))
}

pub struct Issued<'a> {
    pub keys: Vec<&'a [u8]>,
    /// The session that the request named is over.
    pub ended: bool,
}

/// The scopes, each a domain and a path, for which we have seen the cookie issued. Only hashes are
/// kept, as a client chooses the length of a path.
///
/// Apps delete stray cookies of the same name, as after a change of path or domain. So a deletion
/// ends a session only if it is for one of these scopes.
pub type Scopes = RefCell<HashSet<u64>>;

/// The keys that a response issues or ends. None if no backend can issue this kind of key.
pub fn issued<'a>(
    source: &Option<KeySource>,
    scopes: &Scopes,
    request: &Request,
    response: &'a Response,
) -> Option<Issued<'a>> {
    let source = source.as_ref()?;
    match source.kind {
        KeyKind::Header => {
            let succeeded = (200..300).contains(&response.status);
            let ended = source.ends_on_delete && request.method() == b"DELETE" && succeeded;
            let key = response.header(&source.name);
            Some(Issued {
                keys: key.into_iter().filter(|x| !(ended || x.is_empty())).collect(),
                ended,
            })
        }
        KeyKind::Cookie => {
            Some(in_cookies(&source.name, &mut scopes.borrow_mut(), request, response))
        }
        KeyKind::Query | KeyKind::Path => None,
    }
}

fn in_cookies<'a>(
    name: &str,
    scopes: &mut HashSet<u64>,
    request: &Request,
    response: &'a Response,
) -> Issued<'a> {
    let (deleted, mut live): (Vec<_>, Vec<_>) =
        set_cookie::named(&response.head, name).partition(|cookie| cookie.deletes);
    live.truncate(MOST_COOKIES);
    for cookie in &live {
        if scopes.len() < MOST_SCOPES {
            scopes.insert(scopes.hasher().hash_one(cookie.scope(request)));
        }
    }
    let is_known = |scope: &(Vec<u8>, &[u8])| match scopes.len() {
        // Until this worker has seen the cookie issued, assume that it has no Domain, and Path=/.
        0 => scope.0.is_empty() && scope.1 == b"/",
        _ => scopes.contains(&scopes.hasher().hash_one(scope)),
    };
    let mut deletions = deleted.iter().map(|cookie| cookie.scope(request));
    let ended = live.is_empty() && deletions.any(|it| is_known(&it) && path_matches(it.1, request));
    Issued { keys: live.iter().map(|cookie| cookie.value).collect(), ended }
}
