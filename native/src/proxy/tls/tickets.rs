//! TLS session tickets, under a key that all of a balancer's native workers derive in the same way.

use aws_lc_rs::aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};
use aws_lc_rs::hmac;
use rustls::server::ProducesTickets;

use crate::ipc::snapshot::Listener;

/// A ticket's lifetime in seconds, the same as OpenSSL's. Control changes the secret twice a day,
/// which invalidates all tickets.
const LIFETIME: u32 = 7200;

#[derive(Debug)]
pub struct Tickets(RandomizedNonceKey);

impl Tickets {
    /// The key depends on the certificates, so that no TLS session outlives the certificate that it
    /// began with.
    pub fn of(listener: &Listener) -> Result<Self, rustls::Error> {
        let mut derivation =
            hmac::Context::with_key(&hmac::Key::new(hmac::HMAC_SHA256, &listener.ticket_secret));
        listener.certificates.iter().for_each(|certificate| derivation.update(&certificate.chain));
        let key = RandomizedNonceKey::new(&AES_256_GCM, derivation.sign().as_ref());
        key.map(Self).map_err(|_| rustls::Error::EncryptError)
    }
}

impl ProducesTickets for Tickets {
    fn enabled(&self) -> bool {
        true
    }

    fn lifetime(&self) -> u32 {
        LIFETIME
    }

    fn encrypt(&self, session: &[u8]) -> Option<Vec<u8>> {
        let mut ticket = session.to_vec();
        let nonce = self.0.seal_in_place_append_tag(Aad::empty(), &mut ticket).ok()?;
        Some([&nonce.as_ref()[..], &ticket].concat())
    }

    fn decrypt(&self, ticket: &[u8]) -> Option<Vec<u8>> {
        let (nonce, sealed) = ticket.split_first_chunk::<NONCE_LEN>()?;
        let mut session = sealed.to_vec();
        Some(self.0.open_in_place(Nonce::from(nonce), Aad::empty(), &mut session).ok()?.to_vec())
    }
}
