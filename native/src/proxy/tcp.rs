//! The life of one connection to a TCP listener, until it is a tunnel to its backend.
//!
//! A client that closes while its backend is being dialled is still joined to the backend, because
//! some protocols send a message and close at once.

use std::rc::Rc;

use super::access_log::{self, Trace, TunnelRecord};
use super::backend::Backend;
use super::dialler::Dial;
use super::dispatch::{Choice, Dispatch};
use super::listener::Accepted;
use super::pool::Pool;
use super::refusal::{Overload, Refusal};
use super::routes::{Route, Routes};
use super::shared::Shared;
use super::tls::connecting::Protocol;
use super::tunnel::{self, Owner};
use super::wire::Wire;
use crate::alarms::monotonic;
use crate::ipc::counters::TCP;
use crate::proxy_protocol;

/// `route` is an index into `routes`. Any `refusal` has been counted already.
pub async fn serve(
    shared: &'static Shared,
    accepted: Accepted,
    routes: Rc<Routes>,
    route: usize,
    refusal: Option<Refusal>,
) {
    let (route, sender) = (&routes.numbered[route], &accepted.sender);
    let (mut dispatch, pool) = (Dispatch::new(shared, sender.identity, monotonic()), route.pool());
    dispatch.client.https = false;
    let connected = match refusal {
        Some(refusal) => Err(refusal),
        None => {
            let connected =
                connect(shared, &accepted, (&routes, route), pool.as_ref(), &mut dispatch).await;
            connected.inspect_err(|refusal| shared.admission.count_refusal(refusal))
        }
    };
    if sender.listener.proxies.is_some() && accepted.proxied.is_none() {
        // A health check gets no hold, because the hold would never expire, and so no drain could
        // finish.
        dispatch.session = None;
    }

    let row = dispatch
        .backend()
        .map(|it| &*it.row)
        .or(pool.as_ref().map(|it| &it.row))
        .unwrap_or(&shared.row);
    row.count_request(connected.as_ref().map_or_else(|refusal| refusal.status, |_| TCP), None);
    let trace =
        route.policy.access_log.then(|| Trace::of(&dispatch, pool.as_deref(), None, monotonic()));
    trace.iter().for_each(|trace| access_log::connection(trace, connected.as_ref().err()));
    // There is no way to tell a client why it is refused.
    if let (Ok((backend, far)), Some(pool)) = (connected, pool) {
        if let Some(session) = &mut dispatch.session {
            pool.served(session, &backend, true, monotonic());
        }
        let record = trace.map(|trace| TunnelRecord::new(trace, None, b"", false));
        let owner = Owner::new(&pool, &backend, dispatch.session.take(), route, record);
        tunnel::spawn(shared, [accepted.wire, far], owner, accepted.seat, true);
    }
}

async fn connect(
    shared: &Shared,
    accepted: &Accepted,
    (Routes { setup, .. }, route): (&Routes, &Route),
    pool: Option<&Rc<Pool>>,
    dispatch: &mut Dispatch,
) -> Result<(Rc<Backend>, Wire), Refusal> {
    shared.limits.check_rate(dispatch.client.address, &route.policy, setup, dispatch.started)?;
    if route.policy.maintenance {
        return Err(Overload::Maintenance.into());
    }
    let pool = pool.ok_or(Overload::NoBackend)?;
    let mut backend = loop {
        match dispatch.place(pool, None, monotonic())? {
            Choice::Backend(backend) => break backend,
            Choice::Wait(wait) => wait.await,
        }
    };
    loop {
        dispatch.go_to(&backend);
        dispatch.dial_began = Some(monotonic());
        let header = backend.spec().send_proxy.then(|| proxy_protocol::header_for(accepted.ends()));
        let (timeout, preamble) =
            (pool.view().spec.connect_timeout, header.as_deref().unwrap_or_default());
        let dialled = shared
            .dialler
            .dial(Dial { backend: &backend, setup, timeout, protocol: Protocol::Raw, preamble })
            .await;
        dispatch.end_dial();
        match dialled {
            Ok(dialled) => return Ok((backend, dialled.wire)),
            Err(error) => backend = dispatch.dial_failed(pool, &backend, &error)?,
        }
    }
}
