//! Reads the extensions by which an issuer limits what a certificate may be used for.

use x509_parser::extensions::{GeneralSubtree, KeyUsage};
use x509_parser::oid_registry::{
    OID_X509_EXT_BASIC_CONSTRAINTS, OID_X509_EXT_EXTENDED_KEY_USAGE, OID_X509_EXT_KEY_USAGE,
    OID_X509_EXT_NAME_CONSTRAINTS, OID_X509_EXT_SUBJECT_ALT_NAME,
};
use x509_parser::prelude::{ParsedExtension, X509Extension};

use super::general_name::GeneralName;

/// What a peer's certificate and its CAs must allow, if they list purposes.
#[derive(Clone, Copy)]
pub enum Purpose {
    Client,
    Server,
}

/// The limits of one certificate. An extension that is absent limits nothing.
#[derive(Clone, Debug, Default)]
pub struct Limits {
    /// The CA flag of basicConstraints, if the certificate has that extension.
    pub ca_flag: Option<bool>,
    /// Whether the Netscape certificate type, which came before basicConstraints, marks it as a CA for TLS.
    pub is_netscape_ca: bool,
    /// How many CAs may stand between this one and a peer.
    pub path_length: Option<u32>,
    pub key_usage: Option<KeyUsage>,
    excludes_clients: bool,
    excludes_servers: bool,
    pub name_constraints: Option<NameConstraints>,
    /// The identifier of an extension that may hold a limit, but is damaged, repeated, or critical and unknown.
    pub unreadable: Option<String>,
}

/// The names that a CA may and may not certify.
#[derive(Clone, Debug)]
pub struct NameConstraints {
    pub permitted: Vec<GeneralName>,
    pub excluded: Vec<GeneralName>,
}

impl Limits {
    pub fn new(extensions: &[X509Extension<'_>]) -> Self {
        let mut limits = Self::default();
        let mut unreadable = None;
        for extension in extensions {
            if !limits.read(extension.parsed_extension()) && extension.critical {
                unreadable = Some(extension);
            }
        }
        for oid in [
            OID_X509_EXT_BASIC_CONSTRAINTS,
            OID_X509_EXT_KEY_USAGE,
            OID_X509_EXT_EXTENDED_KEY_USAGE,
            OID_X509_EXT_NAME_CONSTRAINTS,
            OID_X509_EXT_SUBJECT_ALT_NAME,
        ] {
            let mut copies = extensions.iter().filter(|extension| extension.oid == oid);
            let damaged = copies.next().filter(|first| first.parsed_extension().error().is_some());
            unreadable = unreadable.or(damaged).or(copies.next());
        }
        Self { unreadable: unreadable.map(|extension| format!("{:.60}", extension.oid.to_id_string())), ..limits }
    }

    pub fn allows(&self, purpose: Purpose) -> bool {
        match purpose {
            Purpose::Client => !self.excludes_clients,
            Purpose::Server => !self.excludes_servers,
        }
    }

    /// Returns whether the extension is understood.
    fn read(&mut self, extension: &ParsedExtension<'_>) -> bool {
        match extension {
            ParsedExtension::BasicConstraints(basic) => {
                self.ca_flag = Some(basic.ca);
                self.path_length = basic.path_len_constraint;
            }
            ParsedExtension::NSCertType(kind) => self.is_netscape_ca = kind.ssl_ca(),
            ParsedExtension::KeyUsage(usage) => self.key_usage = Some(*usage),
            ParsedExtension::ExtendedKeyUsage(usage) => {
                self.excludes_clients = !usage.client_auth && !usage.any;
                self.excludes_servers = !usage.server_auth && !usage.any;
            }
            ParsedExtension::NameConstraints(constraints) => {
                let bases = |subtrees: &Option<Vec<GeneralSubtree<'_>>>| {
                    subtrees.iter().flatten().map(|subtree| GeneralName::new(&subtree.base)).collect()
                };
                self.name_constraints = Some(NameConstraints {
                    permitted: bases(&constraints.permitted_subtrees),
                    excluded: bases(&constraints.excluded_subtrees),
                });
            }
            // Ringbolt asks for no certificate policy, and like OpenSSL it then ignores the extensions about them.
            ParsedExtension::CertificatePolicies(_)
            | ParsedExtension::PolicyConstraints(_)
            | ParsedExtension::PolicyMappings(_)
            | ParsedExtension::InhibitAnyPolicy(_) => {}
            // These limit nothing.
            ParsedExtension::SubjectKeyIdentifier(_)
            | ParsedExtension::AuthorityKeyIdentifier(_)
            | ParsedExtension::CRLDistributionPoints(_)
            | ParsedExtension::SubjectAlternativeName(_) => {}
            _ => return false,
        }
        true
    }
}
