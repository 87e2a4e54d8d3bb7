//! What is refused or redirected before any backend is chosen, in the order of the checks.

use super::client_limits::ClientLimits;
use super::http::rewriting::Rewrite;
use super::refusal::{Overload, Refusal};
use super::routes::{Route, Routes};
use crate::http1::request::{Request, split_authority};
use crate::ipc::snapshot::Listener;
use crate::text::Text;

const MAINTENANCE_RETRY: f64 = 30.0;

pub fn screen(
    limits: &ClientLimits,
    (routes, route): (&Routes, &Route),
    listener: &Listener,
    (request, rewrite): (&Request, &Rewrite),
    now: f64,
) -> Result<(), Refusal> {
    let (policy, setup, address) = (&route.policy, &routes.setup, rewrite.client.address);
    limits.check_rate(address, policy, setup, now)?;
    if listener.redirect && !rewrite.client.https {
        require_https(request, listener.https_port)?;
    }
    if let Some(guards) = &routes.guards {
        let applying = guards.applying(&route.spec, rewrite.own_host(), request.path());
        if let Some(guard) = applying.allows.iter().find(|guard| !guard.allow.contains(address)) {
            return Err(Refusal::forbidden(&guard.name));
        }
        let mut paid = vec![&policy.rate_scope];
        for other in applying.rates.iter().map(|rate| &setup.policies[rate.policy]) {
            if !paid.contains(&&other.rate_scope) {
                paid.push(&other.rate_scope);
                limits.check_rate(address, other, setup, now)?;
            }
        }
    }
    if policy.maintenance {
        return Err(Overload::Maintenance.retry_after(MAINTENANCE_RETRY));
    }
    // Redirect to add the slash, or a browser would resolve the page's relative links outside the
    // prefix.
    let prefix = route.spec.prefix.as_bytes();
    if !prefix.is_empty() && request.path() == prefix && opens_a_page(request) {
        let location = [&rewrite.whole_prefix()[..], b"/", &request.target()[prefix.len()..]];
        return Err(Refusal::redirect(307, "this page's path ends with a slash", &location));
    }
    Ok(())
}

/// Returns a redirect to HTTPS, unless the request is a certificate authority's ACME challenge.
fn require_https(request: &Request, https_port: Option<u16>) -> Result<(), Refusal> {
    let token = request.path().strip_prefix(b"/.well-known/acme-challenge/");
    if token.is_some_and(|token| !["..", "%", "\\"].iter().any(|mark| token.includes(mark))) {
        return Ok(());
    }
    let Some((host, port)) = split_authority(request.host()).filter(|_| request.target() != b"*")
    else {
        return Err(Refusal::new(
            400,
            "this server needs HTTPS, and the request names no valid host",
        ));
    };
    // A client that came to the default port is sent to the default port, which may well be mapped
    // to a different one of ours.
    let ours = https_port.filter(|_| !matches!(port, b"" | b"80"));
    let port = ours.map(|port| format!(":{port}")).unwrap_or_default();
    let location = [b"https://", host, port.as_bytes(), request.target()];
    Err(Refusal::redirect(308, "this server needs HTTPS", &location))
}

/// Whether a browser is navigating to a page. Sec-Fetch-Mode is sent only to secure sites, so
/// Upgrade-Insecure-Requests counts too.
fn opens_a_page(request: &Request) -> bool {
    let navigates = request.has("upgrade-insecure-requests");
    request.method() == b"GET"
        && (navigates || request.header("sec-fetch-mode") == Some(b"navigate"))
}
