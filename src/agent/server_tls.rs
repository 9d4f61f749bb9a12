//! The server's side of TLS, as the web config file sets it.

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{
    DigitallySignedStruct, DistinguishedName, NamedGroup, RootCertStore, ServerConfig,
    SignatureScheme, SupportedCipherSuite, SupportedProtocolVersion, version,
};
use x509_cert::Certificate;
use x509_cert::der::Decode;
use x509_cert::ext::pkix::SubjectAltName;
use x509_cert::ext::pkix::name::GeneralName;

use crate::config::{Curve, Pem, ServerTls, TlsVersion};
use crate::model::printable;

/// Go has these too, and lets no config turn them off.
const TLS13_SUITES: [&str; 3] = [
    "TLS_AES_128_GCM_SHA256",
    "TLS_AES_256_GCM_SHA384",
    "TLS_CHACHA20_POLY1305_SHA256",
];

#[expect(
    deprecated,
    reason = "the provider with post-quantum key exchange is a far larger C build"
)]
pub fn cryptography() -> CryptoProvider {
    crypto::ring::default_provider()
}

fn read(pem: Pem) -> Result<Vec<u8>> {
    match pem {
        Pem::File(path) => std::fs::read(path).with_context(|| pem.to_string()),
        Pem::Inline { text, .. } => Ok(text.into()),
    }
}

fn certificates(pem: Pem) -> Result<Vec<CertificateDer<'static>>> {
    let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&read(pem)?).collect();
    let found = found.with_context(|| pem.to_string())?;
    ensure!(!found.is_empty(), "{pem} holds no PEM certificate");
    Ok(found)
}

fn private_key(pem: Pem) -> Result<PrivateKeyDer<'static>> {
    PrivateKeyDer::from_pem_slice(&read(pem)?)
        .map_err(|_| anyhow!("{pem} holds no PEM private key"))
}

fn is_tls12(suite: &SupportedCipherSuite) -> bool {
    matches!(suite, SupportedCipherSuite::Tls12(_))
}

fn keep_suites(suites: &mut Vec<SupportedCipherSuite>, names: &[String]) -> Result<()> {
    let names: Vec<_> = names.iter().map(|name| name.to_uppercase()).collect();
    let is_named = |suite: &SupportedCipherSuite, name: &str| suite.suite().as_str() == Some(name);
    for name in &names {
        ensure!(
            name.starts_with("TLS_"),
            "{name:?} is not the name of a cipher suite"
        );
        let is_known = suites.iter().any(|suite| is_named(suite, name));
        if !is_known && !TLS13_SUITES.contains(&name.as_str()) {
            let name = printable(name);
            tracing::warn!("cipher_suites: {name} is left out, since the agent lacks it");
        }
    }
    if !names.is_empty() {
        suites.retain(|suite| !is_tls12(suite) || names.iter().any(|name| is_named(suite, name)));
    }
    Ok(())
}

fn provider(tls: &ServerTls) -> Result<CryptoProvider> {
    let mut provider = cryptography();
    keep_suites(&mut provider.cipher_suites, &tls.cipher_suites).context("cipher_suites")?;
    if !tls.curve_preferences.is_empty() {
        let group_of = |curve: &Curve| match curve {
            Curve::P256 => NamedGroup::secp256r1,
            Curve::P384 => NamedGroup::secp384r1,
            Curve::P521 => NamedGroup::secp521r1,
            Curve::X25519 => NamedGroup::X25519,
        };
        let wanted: Vec<_> = tls.curve_preferences.iter().map(group_of).collect();
        let groups = &mut provider.kx_groups;
        groups.retain(|group| wanted.contains(&group.name()));
        ensure!(
            !groups.is_empty(),
            "curve_preferences: the agent lacks CurveP521; add another curve"
        );
    }
    Ok(provider)
}

fn protocol_versions(
    tls: &ServerTls,
    provider: &CryptoProvider,
) -> Result<Vec<&'static SupportedProtocolVersion>> {
    let min = tls.min_version.unwrap_or(TlsVersion::Tls12);
    let max = tls.max_version.unwrap_or(TlsVersion::Tls13);
    ensure!(min <= max, "min_version is above max_version");
    let mut versions = Vec::new();
    if (min..=max).contains(&TlsVersion::Tls12) && provider.cipher_suites.iter().any(is_tls12) {
        versions.push(&version::TLS12);
    }
    if (min..=max).contains(&TlsVersion::Tls13) {
        versions.push(&version::TLS13);
    }
    ensure!(
        !versions.is_empty(),
        "max_version needs TLS13, or TLS12 and a cipher suite with GCM or CHACHA20"
    );
    Ok(versions)
}

/// Takes any certificate whose key the client has, whoever issued it.
#[derive(Debug)]
struct AnyCertificate(WebPkiSupportedAlgorithms);

impl ClientCertVerifier for AnyCertificate {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}

/// The kubelet's probes have no certificate, so one is demanded by the routes and not by the handshake.
fn client_verifier(tls: &ServerTls) -> Result<Arc<dyn ClientCertVerifier>> {
    let auth = tls.client_auth_type;
    let Some(authority) = tls.client_authority().filter(|_| auth.verifies()) else {
        if !auth.needs_certificate() {
            return Ok(WebPkiClientVerifier::no_client_auth());
        }
        tracing::warn!(
            "client_auth_type: {} takes a certificate from anyone",
            auth.word()
        );
        let algorithms = cryptography().signature_verification_algorithms;
        return Ok(Arc::new(AnyCertificate(algorithms)));
    };
    let mut roots = RootCertStore::empty();
    for certificate in certificates(authority)? {
        roots.add(certificate)?;
    }
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), cryptography().into());
    Ok(verifier.allow_unauthenticated().build()?)
}

pub fn server_config(tls: &ServerTls) -> Result<ServerConfig> {
    let provider = provider(tls)?;
    let versions = protocol_versions(tls, &provider)?;
    let builder = ServerConfig::builder_with_provider(provider.into())
        .with_protocol_versions(&versions)?
        .with_client_cert_verifier(client_verifier(tls)?);
    let key = private_key(tls.private_key().map_err(anyhow::Error::msg)?)?;
    let chain = certificates(tls.certificate().map_err(anyhow::Error::msg)?)?;
    Ok(builder.with_single_cert(chain, key)?)
}

fn spell(name: &GeneralName) -> Option<String> {
    match name {
        GeneralName::DnsName(text)
        | GeneralName::Rfc822Name(text)
        | GeneralName::UniformResourceIdentifier(text) => Some(text.to_string()),
        GeneralName::IpAddress(octets) => {
            let octets = octets.as_bytes();
            let v4 = <[u8; 4]>::try_from(octets).map(IpAddr::from);
            let address = v4.or_else(|_| <[u8; 16]>::try_from(octets).map(IpAddr::from));
            Some(address.ok()?.to_string())
        }
        _ => None,
    }
}

/// The host names, mail addresses, URIs and IP addresses of a certificate.
pub fn alternative_names(certificate: &CertificateDer) -> Vec<String> {
    let names = Certificate::from_der(certificate)
        .and_then(|certificate| certificate.tbs_certificate.get::<SubjectAltName>());
    match names {
        Ok(Some((_, SubjectAltName(names)))) => names.iter().filter_map(spell).collect(),
        Ok(None) | Err(_) => Vec::new(),
    }
}
