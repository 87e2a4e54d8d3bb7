//! TLS with clients, and the choice of a certificate by SNI.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs::{default_provider, sign::any_supported_type};
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{Acceptor, ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio::net::TcpStream;
use tokio_rustls::LazyConfigAcceptor;

use super::tickets::Tickets;

use crate::ipc::snapshot::{Certificate, Listener};
use crate::proxy::{http2, wire::Wire};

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

/// Control has already checked that the key matches the certificate, so the certificate is not
/// parsed here. That lets us present any certificate that OpenSSL would, such as one of X.509
/// version 1.
fn load(certificate: &Certificate) -> Result<Arc<CertifiedKey>, rustls::Error> {
    let unreadable = |error: pem::Error| rustls::Error::General(error.to_string());
    let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&certificate.chain).collect();
    let key = PrivateKeyDer::from_pem_slice(&certificate.key).map_err(unreadable)?;
    Ok(Arc::new(CertifiedKey::new(chain.map_err(unreadable)?, any_supported_type(&key)?)))
}

pub fn config(listener: &Listener) -> Result<Arc<ServerConfig>, rustls::Error> {
    let mut certificates = Certificates::default();
    for certificate in &listener.certificates {
        let loaded = load(certificate)?;
        for name in &certificate.names {
            certificates.by_name.entry(name.clone()).or_insert_with(|| loaded.clone());
        }
        certificates.first.get_or_insert(loaded);
    }

    let builder = ServerConfig::builder_with_provider(Arc::new(default_provider()));
    let mut config = builder
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(certificates));
    if listener.tcp.is_none() {
        let offered = ["h2", "http/1.1"].into_iter().skip((!listener.http2).into());
        config.alpn_protocols = offered.map(Vec::from).collect();
    }
    if !listener.ticket_secret.is_empty() {
        config.ticketer = Arc::new(Tickets::of(listener)?);
    }
    config.send_tls13_tickets = 1;
    Ok(Arc::new(config))
}

pub async fn shake_hands(socket: TcpStream, config: &Arc<ServerConfig>) -> io::Result<Wire> {
    let start = LazyConfigAcceptor::new(Acceptor::default(), socket).await?;
    let mut config = config.clone();
    let is_ours = |offer: &[u8]| config.alpn_protocols.iter().any(|ours| ours == offer);
    if let Some(offers) = start.client_hello().alpn().map(Vec::from_iter)
        && !(config.alpn_protocols.is_empty() || offers.iter().any(|offer| is_ours(offer)))
    {
        if offers.contains(&&b"h2"[..]) {
            http2::warn_that_it_is_off();
        }
        // With no protocol in common, rustls would end the handshake, whereas OpenSSL goes on
        // without ALPN. Do as OpenSSL does.
        Arc::make_mut(&mut config).alpn_protocols.clear();
    }
    start.into_stream(config).await.map(Wire::to_a_client)
}
