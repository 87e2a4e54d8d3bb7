//! Keeping our cookie out of shared caches, which would hand one client's cookie to all.

use crate::http1::syntax;
use crate::text::Text;

/// These headers overrule Cache-Control at a CDN (RFC 9213, and the older Surrogate-Control), and
/// in nginx.
fn is_for_cdns(name: &[u8]) -> bool {
    let is_targeted = name.to_ascii_lowercase().ends_with(b"cdn-cache-control");
    is_targeted || name.is("surrogate-control") || name.is("x-accel-expires")
}

fn directives(head: &[u8]) -> Vec<&[u8]> {
    let is_gap = |byte: &u8| b" \t,".contains(byte);
    let is_in_name = |byte: &u8| !(is_gap(byte) || b"=\"".contains(byte));
    let mut found = Vec::new();
    for mut rest in syntax::values(head, "cache-control") {
        while let Some(start) = rest.iter().position(is_in_name) {
            rest = &rest[start..];
            let name = rest.iter().take_while(|byte| is_in_name(byte)).count();
            let argument = match &rest[name..] {
                [b'=', b'"', quoted @ ..] if quoted.contains(&b'"') => {
                    quoted.before(b'"').len() + 3
                }
                argument @ [b'=', ..] => argument.iter().take_while(|byte| !is_gap(byte)).count(),
                _ => 0,
            };
            found.push(&rest[..name + argument]);
            rest = &rest[name + argument..];
        }
    }
    found
}

fn forbids_sharing(directives: &[&[u8]]) -> bool {
    directives.iter().any(|each| each.is("private") || each.is("no-store"))
}

/// Whether a shared cache would keep this response, so that making it private has a cost.
pub fn is_worth_sharing(head: &[u8]) -> bool {
    let directives = directives(head);
    let invites = |each: &&[u8]| {
        let age = each.after_word("max-age=").or_else(|| each.after_word("s-maxage="));
        each.is("public")
            || age.is_some_and(|x| matches!(x.iter().find(|x| **x != b'0'), Some(b'1'..=b'9')))
    };
    let is_dated =
        syntax::fields(head).any(|(name, _)| name.is("expires") || name.is("last-modified"));
    (is_dated || directives.iter().any(invites)) && !forbids_sharing(&directives)
}

/// Changes a head so that only the client's own cache may store it (RFC 9111 5.2.2.7).
pub fn make_private(head: &mut Vec<u8>) {
    let given = directives(head);
    let is_for_sharing = |x: &[u8]| {
        x.is("public") || x.after_word("s-maxage=").or(x.after_word("private=")).is_some()
    };
    let mut kept: Vec<&[u8]> = given.iter().copied().filter(|each| !is_for_sharing(each)).collect();
    if !forbids_sharing(&kept) {
        kept.insert(0, b"private");
    }
    let changed = (kept != given).then(|| kept.join(&b", "[..]));
    syntax::retain_fields(head, |name| {
        !(is_for_cdns(name) || (changed.is_some() && name.is("cache-control")))
    });
    if let Some(value) = changed {
        syntax::push_field(head, b"Cache-Control", &value);
    }
}
