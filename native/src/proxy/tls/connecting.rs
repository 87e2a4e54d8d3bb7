//! TLS with backends.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use rustls::ClientConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::sign::SingleCertAndKey;
use serde_bytes::ByteBuf;
use tokio_rustls::TlsConnector;

use super::verifying::Verifier;
use super::{PROVIDER, load};
use crate::ipc::snapshot::{Backend, Setup};
use crate::shortages;

/// What a connection to a backend is to carry.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
pub enum Protocol {
    Raw,
    Http1,
    Http2,
}

/// With the name that the backend's certificate must have.
pub type Secure = (TlsConnector, ServerName<'static>);
/// The names of the authorities and of our own certificate.
type Kind = (Option<String>, Option<String>, Protocol);

#[derive(Default)]
pub struct Connectors {
    /// PEM, by name.
    authorities: RefCell<HashMap<String, ByteBuf>>,
    made: RefCell<HashMap<Kind, TlsConnector>>,
}

impl Connectors {
    pub fn forget(&self) {
        self.made.take();
    }

    pub fn trust(&self, authorities: HashMap<String, ByteBuf>) {
        if self.authorities.replace(authorities) != *self.authorities.borrow() {
            self.forget();
        }
    }

    /// None for a backend that is spoken to in clear, or that is not to be dialled at all.
    pub fn for_backend(
        &self,
        backend: &Backend,
        protocol: Protocol,
        setup: &Setup,
    ) -> io::Result<Option<Secure>> {
        let Some(name) = &backend.endpoint.server_name else { return Ok(None) };
        let name = ServerName::try_from(name.trim_end_matches('.').to_owned())
            .map_err(io::Error::other)?;
        let kind =
            (backend.endpoint.authorities.clone(), backend.client_certificate.clone(), protocol);
        if let Some(connector) = self.made.borrow().get(&kind) {
            return Ok(Some((connector.clone(), name)));
        }
        let connector =
            connector(self.anchors(kind.0.as_ref())?, &kind, setup).map_err(io::Error::other)?;
        self.made.borrow_mut().insert(kind, connector.clone());
        Ok(Some((connector, name)))
    }

    /// Without a name, the system's.
    fn anchors(&self, name: Option<&String>) -> io::Result<Vec<CertificateDer<'static>>> {
        let Some(name) = name else {
            shortages::require_descriptor()?; // without one, we would silently trust no authority
            return Ok(rustls_native_certs::load_native_certs().certs);
        };
        // A backend that has just been removed may name a file that the snapshot no longer has.
        let authorities = self.authorities.borrow();
        Ok(authorities
            .get(name)
            .iter()
            .flat_map(|pem| CertificateDer::pem_slice_iter(pem))
            .flatten()
            .collect())
    }
}

fn connector(
    anchors: Vec<CertificateDer<'static>>,
    (_, ours, protocol): &Kind,
    setup: &Setup,
) -> Result<TlsConnector, rustls::Error> {
    let builder = ClientConfig::builder_with_provider(PROVIDER.clone())
        .with_safe_default_protocol_versions()?;
    let builder =
        builder.dangerous().with_custom_certificate_verifier(Arc::new(Verifier::new(anchors)));
    let mut config = match ours.as_ref().and_then(|name| setup.client_certificates.get(name)) {
        Some(ours) => {
            builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(load(ours)?)))
        }
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = match protocol {
        Protocol::Raw => Vec::new(),
        Protocol::Http1 => vec![b"http/1.1".into()],
        Protocol::Http2 => vec![b"h2".into()],
    };
    // Backends that share a name would be offered each other's tickets.
    config.resumption = rustls::client::Resumption::disabled();
    Ok(TlsConnector::from(Arc::new(config)))
}
