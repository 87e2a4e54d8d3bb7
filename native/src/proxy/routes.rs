//! Routes: finding a request's route in the index that control has compiled, and the live state of
//! each route.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use serde_bytes::Bytes;

use super::guards::Guards;
use super::hosts;
use super::http::forwarding::Shapes;
use super::pool::Pool;
use crate::http1::request::Request;
use crate::ipc::snapshot::{self, Policy, Setup};

/// A pool, and how its requests are treated.
pub struct Route {
    pub spec: Rc<snapshot::Route>,
    pub policy: Rc<Policy>,
    pub shapes: Shapes,
    pool: RefCell<Option<Rc<Pool>>>,
}

impl Route {
    pub fn pool(&self) -> Option<Rc<Pool>> {
        self.pool.borrow().clone()
    }
}

/// A lookup takes a step for each segment of the longest prefix, however many routes exist.
pub struct Routes {
    pub setup: Setup,
    pub numbered: Vec<Route>,
    pub guards: Option<Guards>,
    /// The route of every request, if neither host nor path can make a difference.
    only: Option<usize>,
    tunnel_timeouts: HashMap<String, f64>,
}

impl Routes {
    pub fn new(setup: Setup) -> Self {
        let route = |spec: &Rc<snapshot::Route>| {
            let policy = setup.policies[spec.policy].clone();
            Route {
                spec: spec.clone(),
                shapes: Shapes::of(&policy),
                policy,
                pool: RefCell::default(),
            }
        };
        let numbered: Vec<Route> = setup.routes.iter().map(route).collect();
        let timeouts =
            numbered.iter().rev().map(|x| (x.spec.name.clone(), x.policy.tunnel_timeout));
        let (tunnel_timeouts, guards) = (timeouts.collect(), Guards::new(&setup));
        let mut all = setup.index.values().flat_map(HashMap::values).copied();
        let only = all.next().filter(|_| all.next().is_none());
        Self { setup, numbered, guards, only, tunnel_timeouts }
    }

    pub fn bind(&self, pools: &HashMap<String, Rc<Pool>>) {
        for route in &self.numbered {
            route.pool.replace(pools.get(&route.spec.pool).cloned());
        }
    }

    /// Finds a request's route. Paths match as they were sent, by whole segments. Some route always
    /// matches.
    pub fn find(&self, request: &Request) -> &Route {
        &self.numbered[self.only.or_else(|| self.look_up(request)).unwrap_or(0)]
    }

    fn look_up(&self, request: &Request) -> Option<usize> {
        let (host, path) = (hosts::name(request.host()).unwrap_or_default(), request.path());
        let ends = memchr::memchr_iter(b'/', path).filter(|at| *at > 0).chain([path.len()]);
        let prefixes = [0].into_iter().chain(ends.take(self.setup.depth)).map(|end| &path[..end]);
        let tables =
            hosts::patterns(&host).filter_map(|each| self.setup.index.get(Bytes::new(each)));
        let found =
            tables.flat_map(|table| prefixes.clone().filter_map(|x| table.get(Bytes::new(x))));
        found.min().copied()
    }

    /// The tunnel timeout of the route with this name. A relay has no route and gets the longest
    /// timeout, so that the peer's own timeout is the one that ends it.
    pub fn tunnel_timeout(&self, route: Option<&str>) -> Option<f64> {
        match route {
            Some(name) => self.tunnel_timeouts.get(name).copied(),
            None => self.setup.policies.iter().map(|each| each.tunnel_timeout).reduce(f64::max),
        }
    }
}
