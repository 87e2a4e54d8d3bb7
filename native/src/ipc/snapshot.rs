//! Everything that a worker needs to serve, as control has compiled it. stickylb/ipc/snapshot.py
//! has the meaning of each field.

use std::collections::HashMap;
use std::rc::Rc;

use serde::Deserialize;
use serde_bytes::ByteBuf;

use crate::logs::{Format, Level};
use crate::routing::clients::Networks;

#[derive(Deserialize)]
pub struct Snapshot {
    pub serial: u64,
    pub setup: Option<Setup>,
    pub pools: HashMap<String, Pool>,
    pub authorities: HashMap<String, ByteBuf>,
    pub has_peers: bool,
    pub sockets: HashMap<u64, usize>,
    pub descriptors: Vec<u64>,
}

// The parts that come from the configuration file.

#[derive(Deserialize)]
pub struct Setup {
    pub listeners: Vec<Rc<Listener>>,
    pub trusted: Networks,
    pub secure_hosts: Vec<String>,
    pub policies: Vec<Rc<Policy>>,
    pub routes: Vec<Rc<Route>>,
    pub index: HashMap<ByteBuf, HashMap<ByteBuf, usize>>,
    pub depth: usize,
    pub connections: usize,
    pub total_connections: usize,
    pub client_connections: Option<u64>,
    pub client_prefix: u8,
    pub head_limit: usize,
    pub head_timeout: f64,
    pub idle_timeout: f64,
    pub shutdown_timeout: f64,
    pub log_level: Level,
    pub log_format: Format,
    pub guards: Vec<Rc<Guard>>,
    pub rate_guards: Vec<Rc<RateGuard>>,
    pub pages: Vec<ByteBuf>,
    pub client_certificates: HashMap<String, Certificate>,
}

impl Setup {
    pub fn page_of(&self, policy: &Policy) -> Option<&[u8]> {
        policy.page.map(|number| &self.pages[number][..])
    }

    /// Whether every number that refers to a policy, a route or a page is in range.
    pub fn is_whole(&self) -> bool {
        let rates = self.rate_guards.iter().map(|guard| guard.policy);
        let mut policies = self.routes.iter().map(|route| route.policy).chain(rates).chain([0]);
        let tcp = self.listeners.iter().filter_map(|listener| listener.tcp);
        let indexed = self.index.values().flat_map(HashMap::values).copied();
        policies.all(|number| number < self.policies.len())
            && indexed.chain(tcp).chain([0]).all(|number| number < self.routes.len())
            && self.policies.iter().filter_map(|each| each.page).all(|n| n < self.pages.len())
    }
}

#[derive(Deserialize, PartialEq)]
pub struct Certificate {
    pub chain: ByteBuf,
    pub key: ByteBuf,
    pub names: Vec<String>,
}

#[derive(Deserialize)]
pub struct Listener {
    pub name: String,
    pub certificates: Vec<Certificate>,
    pub proxies: Option<Networks>,
    pub handshake_timeout: f64,
    pub redirect: bool,
    pub https_port: Option<u16>,
    pub tcp: Option<usize>,
    pub ticket_secret: ByteBuf,
    pub http2: bool,
}

impl Listener {
    /// The settings that a connection takes from its listener once, when it is accepted.
    pub fn kind(&self) -> impl PartialEq {
        let greeting = (self.certificates.is_empty(), self.proxies.is_none(), self.tcp.is_none());
        (&self.name, greeting, self.redirect, self.https_port, self.http2)
    }
}

/// What a header's value can be computed from.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    Client,
    Scheme,
    Host,
    Port,
    RequestId,
    Backend,
    Forwarded,
    Prefix,
}

#[derive(Default, Deserialize)]
pub struct HeaderEdits {
    pub remove: Vec<ByteBuf>,
    pub add: Vec<(ByteBuf, ByteBuf)>,
    pub computed: Vec<(ByteBuf, Source)>,
}

impl HeaderEdits {
    pub fn removes(&self, name: &[u8]) -> bool {
        self.remove.iter().any(|each| each.eq_ignore_ascii_case(name))
    }
}

#[derive(Deserialize)]
pub struct Claims {
    pub names: Vec<ByteBuf>,
    pub prefixes: Vec<ByteBuf>,
    pub forbidden: Vec<ByteBuf>,
    pub exempt: Option<ByteBuf>,
    pub client: ByteBuf,
}

#[derive(Deserialize)]
pub struct Policy {
    pub response_timeout: f64,
    pub acknowledgement_timeout: f64,
    pub tunnel_timeout: f64,
    pub body_limit: Option<u64>,
    pub client_rate: Option<(u64, f64)>,
    pub claims: Claims,
    pub request_headers: HeaderEdits,
    pub response_headers: HeaderEdits,
    pub access_log: bool,
    pub rate_scope: ByteBuf,
    pub page: Option<usize>,
    pub maintenance: bool,
    pub request_id: bool,
}

#[derive(Deserialize)]
pub struct Exemptions {
    pub always: Vec<String>,
    pub in_order: Vec<String>,
    pub depth: i64,
}

#[derive(Deserialize)]
pub struct Route {
    pub pool: String,
    pub policy: usize,
    pub name: String,
    pub prefix: String,
    pub exemptions: Exemptions,
}

#[derive(Deserialize)]
pub struct Guard {
    pub name: String,
    pub host: String,
    pub segments: Vec<String>,
    pub pool: Option<String>,
    pub allow: Networks,
}

#[derive(Deserialize)]
pub struct RateGuard {
    pub host: String,
    pub path: String,
    pub segments: Vec<String>,
    pub pool: String,
    pub policy: usize,
}

// The parts that depend on the cluster's current state.

#[derive(Deserialize, PartialEq)]
pub struct Endpoint {
    pub ips: Vec<String>,
    pub port: u16,
    pub path: Option<String>,
    pub server_name: Option<String>,
    pub authorities: Option<String>,
    pub problem: Option<String>,
}

#[derive(Deserialize)]
pub struct Backend {
    pub name: String,
    pub token: u64,
    pub series: u64,
    pub weight: f64,
    pub endpoint: Endpoint,
    pub send_proxy: bool,
    pub max_requests: Option<u64>,
    pub down: bool,
    pub relayed: bool,
    pub keeps_sessions: bool,
    pub evicted: bool,
    pub frozen_after: Option<f64>,
    pub move_cause: MoveCause,
    pub client_certificate: Option<String>,
    pub http2: bool,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum MoveCause {
    Removed,
    Down,
    Drain,
    Failover,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum KeyKind {
    Header,
    Cookie,
    Query,
    Path,
}

#[derive(Clone, Deserialize, PartialEq)]
pub struct KeySource {
    pub kind: KeyKind,
    pub name: String,
    pub segments: Vec<Option<String>>,
    pub ends_on_delete: bool,
    pub verbatim: bool,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum SameSite {
    Lax,
    Strict,
    None,
}

#[derive(Deserialize, PartialEq)]
pub struct Cookie {
    pub name: String,
    pub second_name: String,
    pub attributes: String,
    pub secure: Option<bool>,
    pub same_site: SameSite,
    pub path: String,
    pub max_age: Option<f64>,
    pub has_gaps: bool,
    pub may_be_an_apps: bool,
}

#[derive(Clone, Copy, Deserialize)]
pub struct Gate {
    pub offset: u32,
    pub percent: u32,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum Layout {
    Stickylb,
    Nginx,
}

#[derive(Clone, Copy, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum Placement {
    Random,
    Ip,
    LeastRequests,
    LeastSessions,
}

#[derive(Clone, Deserialize)]
pub struct Pool {
    pub series: u64,
    pub backends: Vec<Rc<Backend>>,
    pub ring: Option<u64>,
    pub tiers: Vec<Vec<String>>,
    pub gates: HashMap<String, Gate>,
    pub overflow: Vec<String>,
    pub layout: Layout,
    pub ipv4_prefix: u8,
    pub ipv6_prefix: u8,
    pub key: Option<KeySource>,
    pub placement: Option<Placement>,
    pub table: Option<u64>,
    pub hold: Option<f64>,
    pub learns: bool,
    pub learned_key: Option<KeySource>,
    pub cookie: Rc<Cookie>,
    pub sets_cookie: bool,
    pub pins: bool,
    pub connect_timeout: f64,
    pub queue_size: u64,
    pub queue_timeout: f64,
}
