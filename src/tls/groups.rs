//! Chooses the key exchange group.
//!
//! rustls ranks the groups by strength. That would send most clients to P-384, at the cost of a round trip and of
//! twice the CPU. So the choice is made here, and rustls is shown only the chosen group.

use rustls::crypto::aws_lc_rs::kx_group;
use rustls::crypto::{ActiveKeyExchange, CompletedKeyExchange, SupportedKxGroup};
use rustls::ffdhe_groups::FfdheGroup;
use rustls::{Error, NamedGroup, ProtocolVersion};

use super::context::{self, ChosenGroups};
use super::hello::ClientHello;
use crate::config::Group;

pub fn choose(ours: &[Group], hello: &ClientHello<'_>) -> ChosenGroups {
    let name = |group: Group| implementation(group).name();
    let common = || ours.iter().copied().filter(|&group| hello.supports_group(name(group)));
    let post_quantum = common().find(|&group| group == Group::X25519MlKem768);
    let classic = common().find(|&group| group != Group::X25519MlKem768);
    let with_share = common().find(|&group| hello.has_key_share(name(group)));
    ChosenGroups { tls12: classic, tls13: post_quantum.or(with_share).or(classic) }
}

pub fn implementation(group: Group) -> &'static dyn SupportedKxGroup {
    match group {
        Group::X25519MlKem768 => kx_group::X25519MLKEM768,
        Group::X25519 => kx_group::X25519,
        Group::P256 => kx_group::SECP256R1,
        Group::P384 => kx_group::SECP384R1,
    }
}

/// Like [`implementation`], but unusable in a handshake for which another group has been chosen.
pub fn if_chosen(group: Group) -> &'static dyn SupportedKxGroup {
    match group {
        Group::X25519MlKem768 => &IfChosen(Group::X25519MlKem768),
        Group::X25519 => &IfChosen(Group::X25519),
        Group::P256 => &IfChosen(Group::P256),
        Group::P384 => &IfChosen(Group::P384),
    }
}

#[derive(Debug)]
struct IfChosen(Group);

impl SupportedKxGroup for IfChosen {
    fn usable_for_version(&self, version: ProtocolVersion) -> bool {
        let chosen = context::with(|context| {
            if version == ProtocolVersion::TLSv1_3 { context.groups.tls13 } else { context.groups.tls12 }
        });
        chosen.is_none_or(|chosen| chosen == self.0) && implementation(self.0).usable_for_version(version)
    }

    fn start(&self) -> Result<Box<dyn ActiveKeyExchange>, Error> {
        implementation(self.0).start()
    }

    fn start_and_complete(&self, peer_key: &[u8]) -> Result<CompletedKeyExchange, Error> {
        implementation(self.0).start_and_complete(peer_key)
    }

    fn ffdhe_group(&self) -> Option<FfdheGroup<'static>> {
        None
    }

    fn name(&self) -> NamedGroup {
        implementation(self.0).name()
    }
}
