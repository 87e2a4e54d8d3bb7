//! Which certificates of a backend's are accepted.
//!
//! rustls keeps to the rules of the public web. OpenSSL, which probes and the aiohttp engine use,
//! also takes three kinds that plain `openssl` commands make, and so must we:
//!
//! - one that is itself among the authorities;
//! - one that is of version 1, or that is marked as an authority;
//! - one that has its name only as its common name.

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::pki_types::{CertificateDer, ServerName, SubjectPublicKeyInfoDer, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use x509_parser::prelude::{GeneralName, X509Certificate, X509Version};
use x509_parser::time::ASN1Time;

use super::PROVIDER;

/// Authorities between a backend's certificate and one that is trusted.
const MOST_INTERMEDIATES: u32 = 6;

#[derive(Debug)]
pub struct Verifier {
    anchors: Vec<CertificateDer<'static>>,
    roots: RootCertStore,
}

fn parse<'a>(certificate: &'a CertificateDer) -> Result<X509Certificate<'a>, CertificateError> {
    x509_parser::parse_x509_certificate(certificate)
        .map(|it| it.1)
        .map_err(|_| CertificateError::BadEncoding)
}

impl Verifier {
    pub fn new(anchors: Vec<CertificateDer<'static>>) -> Self {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(anchors.iter().cloned());
        Self { anchors, roots }
    }

    /// For a certificate that rustls will not look at. A chain that is constrained in any way that
    /// is not checked here is refused.
    fn check_chain<'a>(
        &self,
        leaf: X509Certificate<'a>,
        sent: &'a [CertificateDer],
        now: ASN1Time,
    ) -> Result<(), CertificateError> {
        let mut subject = leaf;
        for depth in 0..=MOST_INTERMEDIATES {
            check_use(&subject, now)?;
            let has_issued = |issuer: &X509Certificate| {
                issuer.subject().as_raw() == subject.issuer().as_raw()
                    && may_issue(issuer, depth)
                    && check_use(issuer, now).is_ok()
                    && subject.verify_signature(Some(issuer.public_key())).is_ok()
            };
            if self.anchors.iter().flat_map(parse).any(|anchor| has_issued(&anchor)) {
                return Ok(());
            }
            let mut intermediates = sent.iter().flat_map(parse).filter(|it| it.is_ca());
            subject = intermediates.find(has_issued).ok_or(CertificateError::UnknownIssuer)?;
        }
        Err(CertificateError::UnknownIssuer)
    }
}

fn may_issue(issuer: &X509Certificate, depth: u32) -> bool {
    let is_authority = match issuer.basic_constraints() {
        Ok(Some(it)) => {
            it.value.ca && it.value.path_len_constraint.is_none_or(|most| depth <= most)
        }
        _ => {
            issuer.version() == X509Version::V1
                && issuer.subject().as_raw() == issuer.issuer().as_raw()
        }
    };
    let may_sign =
        issuer.key_usage().is_ok_and(|usage| usage.is_none_or(|it| it.value.key_cert_sign()));
    is_authority && may_sign && matches!(issuer.name_constraints(), Ok(None))
}

fn check_use(certificate: &X509Certificate, now: ASN1Time) -> Result<(), CertificateError> {
    if now > certificate.validity().not_after {
        Err(CertificateError::Expired)
    } else if now < certificate.validity().not_before {
        Err(CertificateError::NotValidYet)
    } else if !certificate
        .extended_key_usage()
        .is_ok_and(|it| it.is_none_or(|it| it.value.server_auth))
    {
        Err(CertificateError::InvalidPurpose)
    } else if certificate
        .extensions()
        .iter()
        .any(|it| it.critical && it.parsed_extension().unsupported())
    {
        Err(CertificateError::UnhandledCriticalExtension)
    } else {
        Ok(())
    }
}

/// The common name counts only where no other DNS name is given (RFC 6125 6.4.4).
fn has_as_common_name(certificate: &X509Certificate, name: &ServerName) -> bool {
    let (ServerName::DnsName(name), Ok(others)) = (name, certificate.subject_alternative_name())
    else {
        return false;
    };
    let mut others = others.iter().flat_map(|extension| &extension.value.general_names);
    let wildcard = name
        .as_ref()
        .split_once('.')
        .filter(|it| it.1.contains('.'))
        .map(|it| format!("*.{}", it.1));
    let matches = |given: &str| {
        [Some(name.as_ref()), wildcard.as_deref()]
            .iter()
            .flatten()
            .any(|x| x.eq_ignore_ascii_case(given))
    };
    !others.any(|other| matches!(other, GeneralName::DNSName(_)))
        && certificate.subject().iter_common_name().any(|given| given.as_str().is_ok_and(matches))
}

/// By the certificate's key alone, whatever its version. In TLS 1.3 a scheme has one algorithm.
fn check_signature(
    message: &[u8],
    certificate: &CertificateDer,
    signed: &DigitallySignedStruct,
    most_algorithms: usize,
) -> Result<HandshakeSignatureValid, Error> {
    let key = SubjectPublicKeyInfoDer::from(parse(certificate)?.tbs_certificate.subject_pki.raw);
    let key =
        webpki::RawPublicKeyEntity::try_from(&key).map_err(|_| CertificateError::BadEncoding)?;
    let schemes = PROVIDER.signature_verification_algorithms.mapping.iter();
    let mut algorithms =
        schemes.filter(|it| it.0 == signed.scheme).flat_map(|it| it.1).take(most_algorithms);
    if algorithms
        .any(|algorithm| key.verify_signature(*algorithm, message, signed.signature()).is_ok())
    {
        Ok(HandshakeSignatureValid::assertion())
    } else {
        Err(CertificateError::BadSignature.into())
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let (leaf, for_rustls) = (parse(certificate)?, ParsedCertificate::try_from(certificate));
        let time = ASN1Time::from_timestamp(now.as_secs() as i64)
            .map_err(|_| Error::FailedToGetCurrentTime)?;
        let is_named = for_rustls.as_ref().is_ok_and(|it| verify_server_name(it, name).is_ok());
        if !(is_named || has_as_common_name(&leaf, name)) {
            return Err(CertificateError::NotValidForName.into());
        }
        match &for_rustls {
            _ if self.anchors.contains(certificate) => check_use(&leaf, time)?,
            // rustls would hold no common name to the names that an authority is limited to.
            Ok(parsed) if is_named && !leaf.is_ca() => {
                let algorithms = PROVIDER.signature_verification_algorithms.all;
                verify_server_cert_signed_by_trust_anchor(
                    parsed,
                    &self.roots,
                    intermediates,
                    now,
                    algorithms,
                )?;
            }
            _ => self.check_chain(leaf, intermediates, time)?,
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        check_signature(message, certificate, signed, usize::MAX)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        use SignatureScheme::{RSA_PKCS1_SHA256, RSA_PKCS1_SHA384, RSA_PKCS1_SHA512};
        if matches!(signed.scheme, RSA_PKCS1_SHA256 | RSA_PKCS1_SHA384 | RSA_PKCS1_SHA512) {
            return Err(CertificateError::BadSignature.into()); // RFC 8446 4.4.3
        }
        check_signature(message, certificate, signed, 1)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        PROVIDER.signature_verification_algorithms.supported_schemes()
    }
}
