//! The hand-shake between a running process and its successor.
//!
//! Whoever starts the new one sends it a [`Greeting`]. Then the old one sends an [`InheritedStateMessage`] with every listening socket,
//! and the new one answers once it serves. Fields may be added to a version, since unknown ones are ignored; every
//! later release must go on reading version 1.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};

use super::control::ControlSocket;
use super::listeners::{ListeningSockets, SocketSet};
use crate::config::watch::Pipes;
use crate::privsep::greeting::{CHANNEL_VARIABLE, Greeting};
use crate::service::pause::state;
use crate::sys::{channel, process};
use crate::tls::tickets::RandomKey;
use crate::transport::quic::ids::ProcessTag;
use crate::transport::quic::old_processes::OldProcess;

const VERSION: u32 = 1;
/// The successor has this long to start, which is enough for many thousands of certificates.
const START_TIMEOUT: Duration = Duration::from_secs(120);

/// The wire form of [`InheritedState`]. The listening sockets travel with it as descriptors.
#[derive(Serialize, Deserialize)]
pub struct InheritedStateMessage {
    version: u32,
    /// Each port takes the next `sockets` descriptors, in order.
    ports: Vec<InheritedPort>,
    ticket_keys: Vec<RandomKey>,
    pipes: Pipes,
    certificate_files: Vec<String>,
    /// Its descriptor follows those of the ports, where a release that does not know it closes it unused.
    #[serde(default)]
    control_socket: Option<OsString>,
    #[serde(default)]
    drained_backends: BTreeSet<String>,
    /// The descriptors of these two follow, in this order, where a release that does not know them closes them unused.
    #[serde(default)]
    udp_ports: Vec<InheritedPort>,
    #[serde(default)]
    old_quic: Vec<ProcessTag>,
}

/// One listening address in an [`InheritedStateMessage`].
#[derive(Serialize, Deserialize)]
struct InheritedPort {
    address: SocketAddr,
    sockets: usize,
    activated: bool,
}

impl InheritedPort {
    fn take(self, descriptors: &mut impl Iterator<Item = OwnedFd>, is_udp: bool) -> Result<SocketSet> {
        let sockets: Vec<_> = descriptors.take(self.sockets).map(Arc::new).collect();
        ensure!(self.sockets > 0 && sockets.len() == self.sockets, "the sockets of {} did not arrive", self.address);
        Ok(SocketSet { sockets, is_activated: self.activated, ..SocketSet::new(self.address, is_udp) })
    }
}

/// The successor's report of whether it has started.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum StartReport {
    Serving {
        pid: u32,
        /// The versions of a moved connection's state that it reads.
        #[serde(default)]
        moves: Vec<u32>,
        /// The listeners whose UDP sockets it reads.
        #[serde(default)]
        quic: Vec<SocketAddr>,
    },
    Failed {
        cause: String,
    },
}

/// A successor that serves.
pub struct StartedSuccessor {
    pub pid: u32,
    /// This is `None` if it cannot take this release's connections.
    pub channel: Option<UnixStream>,
    pub quic: Vec<SocketAddr>,
}

/// What a process passes to its successor in an upgrade.
#[derive(Default)]
pub struct InheritedState {
    pub listening: ListeningSockets,
    pub ticket_keys: Vec<RandomKey>,
    pub pipes: Pipes,
    pub certificate_files: Vec<String>,
    pub drained_backends: BTreeSet<String>,
    /// The processes that may still have QUIC connections.
    pub old_quic: Vec<OldProcess>,
}

impl InheritedState {
    /// Returns once the successor serves.
    pub fn send_to(self, channel: UnixStream) -> Result<StartedSuccessor> {
        let successor = &channel;
        let describe = |set: &SocketSet| InheritedPort {
            address: set.address,
            sockets: set.sockets.len(),
            activated: set.is_activated,
        };
        let sets = |is_udp| self.listening.all().filter(move |set| set.is_udp() == is_udp);
        let message = InheritedStateMessage {
            version: VERSION,
            ports: sets(false).map(describe).collect(),
            udp_ports: sets(true).map(describe).collect(),
            old_quic: self.old_quic.iter().map(|(tag, _)| *tag).collect(),
            ticket_keys: self.ticket_keys,
            pipes: self.pipes,
            certificate_files: self.certificate_files,
            control_socket: self.listening.control.as_ref().map(|socket| socket.path.clone().into()),
            drained_backends: self.drained_backends,
        };
        successor.set_read_timeout(Some(START_TIMEOUT))?;
        successor.set_write_timeout(Some(START_TIMEOUT))?;
        let sockets = |is_udp| sets(is_udp).flat_map(|set| &set.sockets).map(AsFd::as_fd);
        let control = self.listening.control.as_ref().map(|socket| socket.listener.as_fd());
        let old_quic = self.old_quic.iter().map(|(_, socket)| socket.as_fd());
        let descriptors = sockets(false).chain(control).chain(sockets(true)).chain(old_quic);
        let sent = channel::send(successor, &message, &descriptors.collect::<Vec<_>>());
        drop((self.listening, self.old_quic));
        match sent.and_then(|()| channel::receive(successor)) {
            Ok((StartReport::Serving { pid, moves, quic }, _)) => {
                Ok(StartedSuccessor { pid, channel: moves.contains(&state::VERSION).then_some(channel), quic })
            }
            Ok((StartReport::Failed { cause }, _)) => Err(anyhow!(cause)),
            Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => {
                Err(anyhow!("it did not serve within {START_TIMEOUT:?}"))
            }
            Err(error) => Err(anyhow!("it ended without serving ({error})")),
        }
    }
}

impl InheritedStateMessage {
    pub fn accept(self, descriptors: Vec<OwnedFd>) -> Result<InheritedState> {
        ensure!(
            self.version == VERSION,
            "the running process speaks upgrade version {}, and this one {VERSION}: restart instead",
            self.version
        );
        let mut descriptors = descriptors.into_iter();
        let mut listening = ListeningSockets::default();
        for port in self.ports {
            listening.spare.push(port.take(&mut descriptors, false)?);
        }
        if let Some(path) = self.control_socket {
            let listener = descriptors.next().context("the control socket did not arrive")?;
            listening.control = Some(ControlSocket { path: path.into(), listener: Arc::new(listener.into()) });
        }
        for port in self.udp_ports {
            listening.spare.push(port.take(&mut descriptors, true)?);
        }
        Ok(InheritedState {
            listening,
            old_quic: self.old_quic.into_iter().zip(descriptors.map(Arc::new)).collect(),
            ticket_keys: self.ticket_keys,
            pipes: self.pipes,
            certificate_files: self.certificate_files,
            drained_backends: self.drained_backends,
        })
    }
}

/// The successor's end of the channel to the process that it replaces.
pub struct UpgradeChannel(UnixStream);

impl UpgradeChannel {
    pub fn find() -> Result<Option<Self>> {
        let Ok(number) = std::env::var(CHANNEL_VARIABLE) else { return Ok(None) };
        let channel = number.parse().map_err(std::io::Error::other).and_then(process::take_inherited);
        Ok(Some(Self(channel.with_context(|| format!("{CHANNEL_VARIABLE} is only for upgrades: unset it"))?.into())))
    }

    /// Receives the state, and the pipes that the configuration may be read from.
    pub fn inherited(&self) -> Result<(InheritedState, Pipes)> {
        const FAILURE: &str = "cannot take over from the running process";
        let (greeting, _) = channel::receive::<Greeting>(&self.0).context(FAILURE)?;
        let (message, descriptors) = channel::receive::<InheritedStateMessage>(&self.0).context(FAILURE)?;
        Ok((message.accept(descriptors)?, greeting.config_pipes))
    }

    /// Returns the channel, on which the old process may go on to offer its connections.
    ///
    /// A process that has started says which listeners' UDP sockets it reads.
    pub fn report(self, started: Result<Vec<SocketAddr>, &anyhow::Error>) -> UnixStream {
        let reply = started.map_or_else(
            |error| StartReport::Failed { cause: format!("{error:#}") },
            |quic| StartReport::Serving { pid: std::process::id(), moves: vec![state::VERSION], quic },
        );
        // A failure means that the predecessor has exited, and then this process must serve all the same.
        let _ = channel::send(&self.0, &reply, &[]);
        self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first release sends these texts, so they must never be edited.
    const VERSION_1: &str = r#"{"version":1,"ports":[{"address":"[::]:443","sockets":2,"activated":false}],
        "ticket_keys":[{"secret":[1,2,3,4,5,6,7,8,9,0,1,2,3,4,5,6,7,8,9,0,1,2,3,4,5,6,7,8,9,0,1,2],"created":5,"retired":null}],
        "pipes":{"/dev/fd/63":[{"kind":"Stream","identity":[1,2],"size":0,"changed":[3,4]},[80,69,77]]},
        "certificate_files":["/etc/site.pem"]}"#;
    const VERSION_1_GREETING: &str = r#"{"config_pipes":{}}"#;

    fn accept(text: &[u8]) -> Result<InheritedState> {
        let (first, second) = UnixStream::pair().unwrap();
        serde_json::from_slice::<InheritedStateMessage>(text)?.accept(vec![first.into(), second.into()])
    }

    #[test]
    fn version_1_is_read_and_a_later_one_refused() {
        let inherited = accept(VERSION_1.as_bytes()).unwrap();
        assert_eq!((inherited.listening.spare[0].sockets.len(), inherited.ticket_keys.len()), (2, 1));
        serde_json::from_str::<Greeting>(VERSION_1_GREETING).unwrap();
        let later = VERSION_1.replace("\"version\":1", "\"version\":2");
        assert!(accept(later.as_bytes()).err().unwrap().to_string().contains("restart instead"));
    }

    proptest::proptest! {
        #![proptest_config(crate::sys::testing::seeded(3000))]

        #[test]
        fn a_damaged_offer_never_gives_a_port_without_sockets(
            at in 0..VERSION_1.len(),
            byte in proptest::sample::select(&b"0129\"[],:x"[..]),
        ) {
            let mut text = VERSION_1.as_bytes().to_vec();
            text[at] = byte;
            if let Ok(inherited) = accept(&text) {
                assert!(inherited.listening.all().all(|set| !set.sockets.is_empty()));
            }
        }
    }
}
