//! TLS with clients, and the choice of a certificate by SNI.

use std::collections::HashMap;
use std::sync::Arc;

use rustls::ServerConfig;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio_rustls::TlsAcceptor;

use super::tickets::Tickets;
use super::{PROVIDER, load};
use crate::ipc::snapshot::Listener;

#[derive(Debug, Default)]
struct Certificates {
    by_name: HashMap<String, Arc<CertifiedKey>>,
    first: Option<Arc<CertifiedKey>>,
}

impl ResolvesServerCert for Certificates {
    fn resolve(&self, hello: ClientHello) -> Option<Arc<CertifiedKey>> {
        let name = hello.server_name().unwrap_or_default().to_ascii_lowercase();
        let wildcard = || self.by_name.get(&format!("*.{}", name.split_once('.')?.1));
        self.by_name.get(&name).or_else(wildcard).or(self.first.as_ref()).cloned()
    }
}

pub fn acceptor(listener: &Listener) -> Result<TlsAcceptor, rustls::Error> {
    let mut certificates = Certificates::default();
    for certificate in &listener.certificates {
        let loaded = load(certificate)?;
        for name in &certificate.names {
            certificates.by_name.entry(name.clone()).or_insert_with(|| loaded.clone());
        }
        certificates.first.get_or_insert(loaded);
    }
    let builder = ServerConfig::builder_with_provider(PROVIDER.clone())
        .with_safe_default_protocol_versions()?;
    let mut config = builder.with_no_client_auth().with_cert_resolver(Arc::new(certificates));
    if listener.tcp.is_none() {
        let offered = ["h2", "http/1.1", "http/1.0"].into_iter().skip((!listener.http2).into());
        config.alpn_protocols = offered.map(Vec::from).collect();
    }
    if !listener.ticket_secret.is_empty() {
        config.ticketer = Arc::new(Tickets::of(listener)?);
    }
    config.send_tls13_tickets = 1;
    Ok(TlsAcceptor::from(Arc::new(config)))
}
