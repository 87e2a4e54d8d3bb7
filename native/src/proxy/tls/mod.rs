//! TLS 1.2 and 1.3, with clients and with backends.

pub mod connecting;
pub mod serving;
mod tickets;
mod verifying;

use std::sync::{Arc, LazyLock};

use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;

use crate::ipc::snapshot::Certificate;

static PROVIDER: LazyLock<Arc<CryptoProvider>> =
    LazyLock::new(|| Arc::new(aws_lc_rs::default_provider()));

/// Control has checked that the key is the certificate's, so that is left unread. Then we can
/// present any that OpenSSL would, such as one of version 1.
fn load(certificate: &Certificate) -> Result<Arc<CertifiedKey>, rustls::Error> {
    let unreadable =
        |error: rustls::pki_types::pem::Error| rustls::Error::General(error.to_string());
    let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&certificate.chain).collect();
    let key = PrivateKeyDer::from_pem_slice(&certificate.key).map_err(unreadable)?;
    Ok(Arc::new(CertifiedKey::new(
        chain.map_err(unreadable)?,
        PROVIDER.key_provider.load_private_key(key)?,
    )))
}
