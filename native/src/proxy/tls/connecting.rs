//! TLS with backends.
//!
//! This uses OpenSSL, configured as Python configures it for probes and for the aiohttp engine.
//! Private authorities and old servers do much that rustls refuses, and a probe must not pass where
//! a request would fail.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::pin::Pin;

use openssl::error::ErrorStack;
use openssl::ssl::{
    Ssl, SslContext, SslFiletype, SslMethod, SslMode, SslOptions, SslVerifyMode, SslVersion,
};
use openssl::x509::X509VerifyResult;
use openssl::x509::verify::{X509CheckFlags, X509VerifyFlags};
use rustix::fs::{MemfdFlags, memfd_create};
use serde_bytes::ByteBuf;
use tokio::net::TcpStream;
use tokio_openssl::SslStream;

use crate::dialling::TlsError;
use crate::ipc::snapshot::{Backend, Certificate, Setup};
use crate::proxy::wire::Wire;
use crate::shortages;

const CIPHERS: &str =
    "@SECLEVEL=2:ECDH+AESGCM:ECDH+CHACHA20:ECDH+AES:DHE+AES:!aNULL:!eNULL:!aDSS:!SHA1:!AESCCM";
/// SSL_OP_IGNORE_UNEXPECTED_EOF, because many servers close TLS with no close_notify.
const IGNORE_UNEXPECTED_EOF: SslOptions = SslOptions::from_bits_retain(1 << 7);

/// What a connection to a backend is to carry.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
pub enum Protocol {
    Raw,
    Http1,
    Http2,
}

pub struct Secure {
    context: SslContext,
    /// The name that the backend's certificate must have.
    name: String,
}

impl Secure {
    pub async fn shake_hands(&self, socket: TcpStream) -> io::Result<Wire> {
        let mut stream = self.begin(socket).map_err(failed)?;
        let Err(error) = Pin::new(&mut stream).connect().await else {
            return Ok(Wire::to_a_backend(stream));
        };
        Err(match (stream.ssl().verify_result(), error.ssl_error().cloned()) {
            (X509VerifyResult::OK, Some(errors)) => failed(errors),
            (X509VerifyResult::OK, None) => {
                error.into_io_error().unwrap_or(io::ErrorKind::UnexpectedEof.into())
            }
            (why, _) => io::Error::other(TlsError(format!("certificate not accepted: {why}"))),
        })
    }

    fn begin(&self, socket: TcpStream) -> Result<SslStream<TcpStream>, ErrorStack> {
        let mut ssl = Ssl::new(&self.context)?;
        ssl.param_mut().set_hostflags(X509CheckFlags::NO_PARTIAL_WILDCARDS);
        match self.name.parse() {
            Ok(address) => ssl.param_mut().set_ip(address)?,
            Err(_) => {
                ssl.param_mut().set_host(&self.name)?;
                ssl.set_hostname(&self.name)?;
            }
        }
        SslStream::new(ssl, socket)
    }
}

fn failed(errors: ErrorStack) -> io::Error {
    let reason =
        errors.errors().first().and_then(|error| error.reason()).unwrap_or("no reason is given");
    io::Error::other(TlsError(format!("TLS failed: {reason}")))
}

/// What decides a TLS context: the names of the authorities and of our own certificate, and the
/// protocol.
type Kind = (Option<String>, Option<String>, Protocol);

#[derive(Default)]
pub struct Connectors {
    /// PEM, by name.
    authorities: RefCell<HashMap<String, ByteBuf>>,
    made: RefCell<HashMap<Kind, SslContext>>,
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

    /// None for a backend that is spoken to in clear.
    pub fn for_backend(
        &self,
        backend: &Backend,
        protocol: Protocol,
        setup: &Setup,
    ) -> io::Result<Option<Secure>> {
        let Some(name) = backend.endpoint.server_name.clone() else { return Ok(None) };
        if name.contains('\0') {
            // The library would panic on a NUL.
            return Err(io::Error::other("its server name has a NUL"));
        }
        let kind =
            (backend.endpoint.authorities.clone(), backend.client_certificate.clone(), protocol);
        if let Some(context) = self.made.borrow().get(&kind).cloned() {
            return Ok(Some(Secure { context, name }));
        }
        // A backend that has just been removed may name a file that the snapshot no longer has.
        let all = self.authorities.borrow();
        let authorities =
            kind.0.as_ref().map(|name| in_a_file(all.get(name).map_or(&[], |pem| pem)));
        let ours = kind.1.as_ref().and_then(|name| setup.client_certificates.get(name));
        let ours = ours.map(|Certificate { chain, key, .. }| {
            Ok::<_, io::Error>([in_a_file(chain)?, in_a_file(key)?])
        });
        let (authorities, ours) = (authorities.transpose()?, ours.transpose()?);
        // With no free descriptor, OpenSSL would silently trust no authority.
        shortages::require_descriptor()?;
        let context = context(authorities, ours, protocol).map_err(failed)?;
        self.made.borrow_mut().insert(kind, context.clone());
        Ok(Some(Secure { context, name }))
    }
}

/// Puts PEM in a memory file, because OpenSSL reads every kind of PEM that it knows only from a
/// file.
fn in_a_file(pem: &[u8]) -> io::Result<File> {
    let mut file = File::from(memfd_create("stickylb", MemfdFlags::CLOEXEC)?);
    file.write_all(pem).map(|()| file)
}

/// Without `authorities`, the context trusts the system's authorities.
fn context(
    authorities: Option<File>,
    ours: Option<[File; 2]>,
    protocol: Protocol,
) -> Result<SslContext, ErrorStack> {
    let path = |file: &File| format!("/dev/fd/{}", file.as_raw_fd());
    let mut context = SslContext::builder(SslMethod::tls_client())?;
    context.set_verify(SslVerifyMode::PEER);
    // Without this, an intermediate authority cannot be trusted by itself.
    context.verify_param_mut().set_flags(X509VerifyFlags::PARTIAL_CHAIN)?;
    context.set_min_proto_version(Some(SslVersion::TLS1_2))?;
    context.set_cipher_list(CIPHERS)?;
    context.set_options(IGNORE_UNEXPECTED_EOF);
    context.set_mode(
        SslMode::ENABLE_PARTIAL_WRITE
            | SslMode::ACCEPT_MOVING_WRITE_BUFFER
            | SslMode::RELEASE_BUFFERS,
    );
    context.set_read_ahead(true);
    match &authorities {
        Some(file) => context.set_ca_file(path(file))?,
        None => context.set_default_verify_paths()?,
    }
    if let Some([chain, key]) = &ours {
        context.set_certificate_chain_file(path(chain))?;
        context.set_private_key_file(path(key), SslFiletype::PEM)?;
    }
    match protocol {
        Protocol::Raw => {}
        Protocol::Http1 => context.set_alpn_protos(b"\x08http/1.1")?,
        Protocol::Http2 => context.set_alpn_protos(b"\x02h2")?,
    }
    Ok(context.build())
}
