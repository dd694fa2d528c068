//! The names that a certificate gives its subject, in the forms that name constraints compare.

use std::net::IpAddr;

use x509_parser::asn1_rs::Tag;
use x509_parser::extensions::GeneralName as Parsed;
use x509_parser::prelude::{AttributeTypeAndValue, FromDer, X509Certificate, X509Name};

/// An alternative name, or the base of a name constraint (RFC 5280, section 4.2.1.6).
#[derive(Clone, Debug)]
pub enum GeneralName {
    Email(String),
    Dns(String),
    Directory(Vec<RelativeName>),
    Uri(String),
    /// In a constraint, a mask follows the address.
    Address(Vec<u8>),
    /// A name that is damaged, or of a form that cannot be compared. Only an otherName has a `type_id`.
    Opaque {
        tag: u32,
        type_id: Vec<u8>,
    },
}

/// One step of a distinguished name: the sorted types and values of its attributes, without case or spare spaces.
pub type RelativeName = Vec<(Vec<u8>, String)>;

impl GeneralName {
    pub fn new(name: &Parsed<'_>) -> Self {
        let opaque = |tag| Self::Opaque { tag, type_id: Vec::new() };
        match name {
            Parsed::OtherName(oid, _) => Self::Opaque { tag: 0, type_id: oid.as_bytes().to_vec() },
            Parsed::RFC822Name(address) => Self::Email((*address).to_owned()),
            Parsed::DNSName(host) => Self::Dns((*host).to_owned()),
            Parsed::X400Address(_) => opaque(3),
            Parsed::DirectoryName(name) => Self::directory(name),
            Parsed::EDIPartyName(_) => opaque(5),
            Parsed::URI(uri) => Self::Uri((*uri).to_owned()),
            Parsed::IPAddress(bytes) => Self::Address(bytes.to_vec()),
            Parsed::RegisteredID(_) => opaque(8),
            Parsed::Invalid(tag, _) => opaque(tag.0),
        }
    }

    /// A certificate's alternative names, its subject, and the email addresses in its subject.
    pub fn all_in(der: &[u8]) -> Option<Vec<Self>> {
        let (_, parsed) = X509Certificate::from_der(der).ok()?;
        let subject = parsed.subject();
        let alternatives = parsed.subject_alternative_name().ok()?;
        let mut names: Vec<Self> = alternatives.iter().flat_map(|it| &it.value.general_names).map(Self::new).collect();
        names.extend(subject.iter().next().map(|_| Self::directory(subject)));
        names.extend(subject.iter_email().map(|address| Self::Email(attribute_text(address))));
        Some(names)
    }

    /// Two names have the same form if a constraint with one as its base applies to the other.
    pub fn form(&self) -> (u32, &[u8]) {
        match self {
            Self::Email(_) => (1, &[]),
            Self::Dns(_) => (2, &[]),
            Self::Directory(_) => (4, &[]),
            Self::Uri(_) => (6, &[]),
            Self::Address(_) => (7, &[]),
            Self::Opaque { tag, type_id } => (*tag, type_id),
        }
    }

    fn directory(name: &X509Name<'_>) -> Self {
        let normalised = |attribute: &AttributeTypeAndValue<'_>| {
            let text = attribute_text(attribute).to_ascii_lowercase();
            (attribute.attr_type().as_bytes().to_vec(), text.split_ascii_whitespace().collect::<Vec<_>>().join(" "))
        };
        let steps = name.iter().map(|step| {
            let mut attributes: RelativeName = step.iter().map(normalised).collect();
            attributes.sort();
            attributes
        });
        Self::Directory(steps.collect())
    }
}

impl From<IpAddr> for GeneralName {
    fn from(address: IpAddr) -> Self {
        Self::Address(match address {
            IpAddr::V4(address) => address.octets().to_vec(),
            IpAddr::V6(address) => address.octets().to_vec(),
        })
    }
}

/// Decodes an attribute of a distinguished name, whichever string type it has.
pub fn attribute_text(attribute: &AttributeTypeAndValue<'_>) -> String {
    let value = attribute.attr_value();
    match (value.tag(), str::from_utf8(value.data)) {
        (Tag::BmpString, _) => {
            let units: Vec<u16> = value.data.chunks_exact(2).map(|two| u16::from_be_bytes([two[0], two[1]])).collect();
            String::from_utf16_lossy(&units)
        }
        (Tag::UniversalString, _) => {
            let points =
                value.data.chunks_exact(4).map(|four| u32::from_be_bytes([four[0], four[1], four[2], four[3]]));
            points.map(|point| char::from_u32(point).unwrap_or(char::REPLACEMENT_CHARACTER)).collect()
        }
        (_, Ok(text)) => text.to_owned(),
        // A TeletexString is Latin-1 in practice.
        (_, Err(_)) => value.data.iter().copied().map(char::from).collect(),
    }
}
