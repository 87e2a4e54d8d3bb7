//! Our own cookie, whose value is the token of the client's backend.
//!
//! If a backend sets a cookie of the same name, the backend's wins, and that client gets ours under
//! a second name. Every balancer reads both names, so none needs to know of the clash.

use std::cell::RefCell;
use std::collections::HashMap;
use std::net::IpAddr;
use std::rc::Rc;

use super::session::{Name, Pin, Session};
use super::withholding::{self, SecureHosts};
use super::{caching, set_cookie};
use crate::alarms::monotonic;
use crate::http1::{request::Request, response::Response, syntax};
use crate::ipc::{messages::Trouble, snapshot::Cookie};
use crate::proxy::http::forwarding::Identity;
use crate::routing::sources::unquoted;
use crate::text::{Text, append};

/// Renewals in each max_age, for responses that a renewal would keep out of shared caches.
const RENEWALS: f64 = 4.0;
const MOST_RENEWALS_REMEMBERED: usize = 16_384;

fn pin_in(value: &[u8]) -> Pin {
    let is_token = |digits: &[u8]| {
        digits.len() == 16 && digits.iter().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
    };
    let digits =
        Some(unquoted(value)).filter(|it| is_token(it) && !matches!(value, [b' ' | b'\t', ..]));
    let token = digits.and_then(|it| u64::from_str_radix(str::from_utf8(it).ok()?, 16).ok());
    token.map_or(Pin::Mangled, Pin::Token)
}

/// The values of the cookies with this name. A browser may have several, for different paths or
/// domains.
fn values_named<'a>(request: &'a Request, name: &str) -> impl Iterator<Item = &'a [u8]> {
    let pairs = request.headers("cookie").flat_map(|header| header.split(|x| b";,".contains(x)));
    pairs.filter_map(|pair| pair.trimmed_start().strip_prefix(name.as_bytes())?.strip_prefix(b"="))
}

pub struct OwnCookie {
    spec: Rc<Cookie>,
    secure_hosts: &'static SecureHosts,
    /// When the next renewal is due, by address and token.
    renewed: RefCell<HashMap<(IpAddr, u64), f64>>,
}

impl OwnCookie {
    pub fn new(spec: Rc<Cookie>, secure_hosts: &'static SecureHosts) -> Self {
        Self { spec, secure_hosts, renewed: RefCell::default() }
    }

    fn spelled(&self, name: Name) -> &str {
        if name == Name::First { &self.spec.name } else { &self.spec.second_name }
    }

    // The request.

    /// The name that our cookie has for this client.
    fn name_in(&self, request: &Request) -> Name {
        let has_second = values_named(request, &self.spec.second_name).next().is_some();
        if has_second { Name::Second } else { Name::First }
    }

    pub fn pins(&self, request: &Request) -> impl Iterator<Item = Pin> {
        values_named(request, self.spelled(self.name_in(request))).map(pin_in)
    }

    /// The request's session, which is unbound only if the client is certainly new.
    ///
    /// Any other request with no usable cookie goes by its address, so that a page's parallel
    /// requests reach the same backend.
    pub fn find(&self, request: &Request, https: bool, reaches: impl Fn(u64) -> bool) -> Session {
        let mut name = self.name_in(request);
        let first = values_named(request, self.spelled(name)).next();
        let pinned = self.pins(request).filter_map(Pin::token).find(|token| reaches(*token));
        let pin = pinned.map(Pin::Token).or_else(|| first.map(pin_in)).unwrap_or_default();
        let session =
            Session { pin, pinned, has_second_cookie: name == Name::Second, ..Session::default() };
        let is_filled = |value: &[u8]| value.iter().any(|byte| !b"\" ".contains(byte));
        if pin == Pin::Mangled && self.spec.may_be_an_apps && first.is_some_and(is_filled) {
            // The value may be the app's own cookie, so ours takes the second name. A browser may
            // send the app's cookie with a request that it leaves ours out of.
            name = Name::Second;
        } else if pin != Pin::None {
            return Session { cookie: Some(name), ..session };
        }
        let cookie = (!self.is_withheld(request, https)).then_some(name);
        // An earlier request that could get no cookie of ours went by its address, and the app may
        // have begun a session there.
        let has_begun = request.has("cookie")
            && (self.spec.has_gaps || withholding::comes_from_a_page(request));
        Session { cookie, unbound: cookie.is_some() && pin == Pin::None && !has_begun, ..session }
    }

    /// Removes our cookie's second name from a request's head, because another stickylb behind this
    /// one would take the cookie for its own.
    pub fn remove_second(&self, head: &mut Vec<u8>) {
        let (prefix, mut kept) = (format!("{}=", self.spec.second_name), Vec::new());
        for line in syntax::lines(head) {
            let Some(value) = line.after_word("cookie:") else {
                append(&mut kept, &[line, b"\r\n"]);
                continue;
            };
            let mut pairs: Vec<_> = value.parts(b';').collect();
            pairs.retain(|pair| !pair.trimmed_start().starts_with(prefix.as_bytes()));
            if !pairs.is_empty() {
                append(
                    &mut kept,
                    &[&line[..line.len() - value.len()], &pairs.join(&b';'), b"\r\n"],
                );
            }
        }
        *head = kept;
    }

    fn is_withheld(&self, request: &Request, https: bool) -> bool {
        let Cookie { same_site, path, secure, .. } = &*self.spec;
        withholding::by_same_site(*same_site, request)
            || (path != "/" && !set_cookie::path_matches(path.as_bytes(), request))
            // With `secure: true` a cookie that is set in clear is ignored, and so does no harm.
            || (!https && secure.is_none() && self.secure_hosts.has(request))
    }

    // The response.

    /// The trouble to report, if the backend sets a cookie with our name. It is no clash if an app
    /// merely echoes every cookie that it gets, or deletes them all.
    pub fn clash(&self, session: &Session, head: &[u8]) -> Option<Trouble> {
        let set = set_cookie::named(head, &self.spec.name).filter(|cookie| !cookie.deletes);
        let mut pins = set.map(|cookie| pin_in(cookie.value));
        let foreign = pins.find(|pin| session.pinned.is_none() || *pin != session.pin)?;
        Some(if foreign == Pin::Mangled { Trouble::Clash } else { Trouble::Nested })
    }

    /// The token to set on a response from the backend that has `token`, if any.
    pub fn token_due(
        &self,
        session: &mut Session,
        token: u64,
        clashes: bool,
        response: &Response,
        client: Identity,
    ) -> Option<u64> {
        let is_displaced = session.cookie? == Name::First && clashes;
        if is_displaced {
            session.cookie = Some(Name::Second);
        }
        if !session.stays(token, response.status == 101) {
            return Some(token);
        }
        let pin = session.pin.token()?;
        (is_displaced || self.needs_renewing(&response.head, (client.address, pin))).then_some(pin)
    }

    /// A request does not say how old its cookie is. So every response renews the cookie, except
    /// that one which a shared cache would keep does so only occasionally.
    fn needs_renewing(&self, head: &[u8], client: (IpAddr, u64)) -> bool {
        let Some(max_age) = self.spec.max_age.filter(|age| *age > 0.0) else { return false };
        let (mut renewed, now) = (self.renewed.borrow_mut(), monotonic());
        if renewed.get(&client).is_some_and(|due| now < *due) && caching::is_worth_sharing(head) {
            return false;
        }
        if renewed.len() >= MOST_RENEWALS_REMEMBERED {
            renewed.clear();
        }
        renewed.insert(client, now + max_age / RENEWALS);
        true
    }

    pub fn set(
        &self,
        session: &Session,
        token: u64,
        response: &mut Response,
        request: &Request,
        https: bool,
    ) {
        if https && self.spec.secure.is_none() {
            self.secure_hosts.add(request);
        }
        if response.status != 101 {
            caching::make_private(&mut response.head);
        }
        let name = self.spelled(session.cookie.unwrap_or(Name::First));
        let secure = if self.spec.secure.unwrap_or(https) { "; Secure" } else { "" };
        let cookie = format!("{name}={token:016x}{}{secure}", self.spec.attributes);
        syntax::push_field(&mut response.head, b"Set-Cookie", cookie.as_bytes());
    }
}
