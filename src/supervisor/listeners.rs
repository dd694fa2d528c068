//! Holds the listening sockets. They outlive reloads and upgrades, because closing one resets the clients in its queue.

use std::collections::HashSet;
use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use socket2::{SockRef, Type};

use super::control::ControlSocket;
use crate::config::Config;
use crate::privsep;
use crate::privsep::{Binding, PrivilegedClient, Request};
use crate::routing::frontend::Frontend;
use crate::shard::{PortUsers, QuicSpec};
use crate::sys::process;

/// The listening sockets of one address, usually one for each shard.
#[derive(Clone)]
pub struct SocketSet {
    /// This is the configured address, so its port may be zero.
    pub address: SocketAddr,
    pub sockets: Vec<Arc<OwnedFd>>,
    /// The service manager passed this one socket, and no other can join its port.
    pub is_activated: bool,
    /// This is set for UDP sockets.
    pub quic_users: Option<Arc<PortUsers>>,
}

/// All the listening sockets that the process holds.
#[derive(Clone, Default)]
pub struct ListeningSockets {
    /// These are in the order of the configuration.
    pub listeners: Vec<SocketSet>,
    /// Each listener that has had `http3` has its UDP sockets here, in its own place.
    pub quic: Vec<Option<SocketSet>>,
    pub admin: Option<SocketSet>,
    pub control: Option<ControlSocket>,
    /// These were inherited, and no listener uses them.
    pub spare: Vec<SocketSet>,
}

impl ListeningSockets {
    pub fn activated() -> Result<Self> {
        let mut spare = Vec::new();
        // The variables are those of sd_listen_fds(3).
        let variable = |name| std::env::var(name).ok()?.parse::<u32>().ok();
        let count = variable("LISTEN_FDS").filter(|_| variable("LISTEN_PID") == Some(std::process::id()));
        for number in (3..).take(count.unwrap_or(0) as usize) {
            let socket = process::take_inherited(number).context("LISTEN_FDS")?;
            let is_udp = SockRef::from(&socket).r#type().is_ok_and(|kind| kind == Type::DGRAM);
            let set = SocketSet {
                sockets: vec![socket.into()],
                is_activated: true,
                ..SocketSet::new(([0; 4], 0).into(), is_udp)
            };
            ensure!(
                is_udp || SockRef::from(&set.sockets[0]).is_listener().unwrap_or(false),
                "activated socket {number} does not listen: use ListenStream or ListenDatagram, and Accept=no"
            );
            spare.push(SocketSet {
                address: set.bound().context("an activated socket is not TCP or UDP: give it an address and port")?,
                ..set
            });
        }
        Ok(Self { spare, ..Self::default() })
    }

    pub fn all(&self) -> impl Iterator<Item = &SocketSet> {
        self.listeners.iter().chain(self.quic.iter().flatten()).chain(&self.admin).chain(&self.spare)
    }

    /// Returns the sockets that `config` needs, reusing open ones and binding the rest. `self` is unchanged.
    pub fn for_config(&self, config: &Config, shards: usize, privileged: &PrivilegedClient) -> Result<Self> {
        let mut unused: Vec<SocketSet> = self.all().cloned().collect();
        let mut listening = Self::default();
        // Where several have port zero, only their order tells them apart, and the admin address is the last.
        if let Some(address) = config.admin {
            unused.reverse();
            let is_moved = |old: &SocketSet| old.address != address && old.address.port() == address.port();
            let mut set = claim(&mut unused, address, false).bind_missing(1, Binding::default(), privileged).context(
                match self.admin.iter().chain(&self.spare).any(is_moved) {
                    true => "admin.listen can move to another address with the same port only by a restart",
                    false => "admin.listen",
                },
            )?;
            set.sockets.truncate(1);
            listening.admin = Some(set);
            unused.reverse();
        }
        let own_ports: HashSet<u16> = self.all().map(|set| set.address.port()).collect();
        for listener in &config.listeners {
            let is_ours = own_ports.contains(&listener.address.port());
            let binding = Binding {
                ipv6_only: config.is_ipv6_only(listener),
                reuse_port: true,
                must_be_free: !is_ours,
                ..Binding::default()
            };
            let tcp = claim(&mut unused, listener.address, false).bind_missing(shards, binding, privileged)?;
            // QUIC takes the very port that TCP has been given. Its sockets stay when it is switched off, since
            // connections may still use them, and new sockets beside those would miss datagrams.
            let udp = Some(claim(&mut unused, tcp.bound().unwrap_or(tcp.address), true))
                .filter(|udp| listener.http3 || !udp.sockets.is_empty());
            let binding = Binding {
                is_udp: true,
                must_be_free: true,
                ipv6_only: SockRef::from(&tcp.sockets[0]).only_v6().unwrap_or(false),
                ..binding
            };
            listening.quic.push(
                udp.map(|udp| udp.bind_missing(shards, binding, privileged).context("http3 needs UDP")).transpose()?,
            );
            listening.listeners.push(tcp);
        }
        // This comes last, so that a refused configuration leaves no file behind.
        let open = |path| ControlSocket::open(path, self.control.as_ref(), privileged);
        listening.control = config.control_socket.as_deref().map(open).transpose()?;
        listening.spare = unused.into_iter().filter(|set| set.is_activated).collect();
        Ok(listening)
    }

    pub fn tune(&self, config: &Config) {
        for (set, listener) in self.listeners.iter().zip(&config.listeners) {
            let tuned = set.sockets.iter().map(|socket| privsep::tune(SockRef::from(socket), &listener.socket));
            if let Some(error) = tuned.filter_map(Result::err).collect::<Vec<_>>().first() {
                log::warn!("cannot set the socket options of {}: {error}", set.address);
            }
        }
        for set in self.quic.iter().flatten() {
            if let Err(error) = privsep::tune_udp(&set.sockets) {
                log::warn!("cannot set the options of the UDP sockets of {}: {error}", set.address);
            }
        }
        for set in &self.spare {
            log::warn!("the service manager passed a socket for {}, but no listener has that address", set.address);
        }
    }
}

impl SocketSet {
    pub fn new(address: SocketAddr, is_udp: bool) -> Self {
        Self { address, sockets: Vec::new(), is_activated: false, quic_users: is_udp.then(Arc::default) }
    }

    pub fn is_udp(&self) -> bool {
        self.quic_users.is_some()
    }

    /// One shard alone reads each UDP socket.
    pub fn quic_spec(&self, index: usize, shards: usize, frontend: Arc<Frontend>) -> QuicSpec {
        QuicSpec {
            sender: self.sockets[index % self.sockets.len()].clone(),
            readers: self.sockets.iter().skip(index).step_by(shards).cloned().collect(),
            frontend,
            users: self.quic_users.clone().unwrap_or_default(),
        }
    }

    /// Returns the bound address, which has the real port where zero was configured.
    pub fn bound(&self) -> Option<SocketAddr> {
        SockRef::from(self.sockets.first()?).local_addr().ok()?.as_socket()
    }

    fn bind_missing(mut self, count: usize, mut binding: Binding, privileged: &PrivilegedClient) -> Result<Self> {
        binding.waits = !self.sockets.is_empty();
        while self.sockets.len() < count && !self.is_activated {
            let address = self.bound().unwrap_or(self.address);
            if let Some(first) = self.sockets.first() {
                binding.must_be_free = false;
                binding.ipv6_only = SockRef::from(first).only_v6().unwrap_or(false);
            }
            self.sockets.push(
                privileged
                    .descriptor(Request::Bind(address, binding))
                    .map_err(|error| explain(address, &error))?
                    .into(),
            );
        }
        Ok(self)
    }

    /// Returns a shard's sockets, and whether it shares them. After an upgrade to fewer shards it has several.
    pub fn sockets_of_shard(&self, index: usize, shards: usize) -> impl Iterator<Item = (Arc<OwnedFd>, bool)> {
        let is_shared = self.sockets.len() < shards;
        let own = self.sockets.iter().enumerate().filter(move |(number, _)| is_shared || number % shards == index);
        own.map(move |(_, socket)| (socket.clone(), is_shared))
    }
}

/// Takes the set with this address, or else gives one with no sockets yet.
fn claim(unused: &mut Vec<SocketSet>, address: SocketAddr, is_udp: bool) -> SocketSet {
    // systemd's `ListenStream=443` is `[::]:443`, and serves IPv4 too.
    let is_any = |set: &SocketSet| {
        let both_wildcards = set.address.ip().is_unspecified() && address.ip().is_unspecified();
        set.is_activated && set.address.port() == address.port() && both_wildcards
    };
    let find = |fits: &dyn Fn(&SocketSet) -> bool| unused.iter().position(|set| set.is_udp() == is_udp && fits(set));
    let index = find(&|set| set.address == address).or_else(|| find(&is_any));
    index.map_or(SocketSet::new(address, is_udp), |index| unused.remove(index))
}

fn explain(address: SocketAddr, error: &io::Error) -> anyhow::Error {
    let hint = match error.kind() {
        io::ErrorKind::AddrInUse => format!(
            "; stop the program that has it (`ss -ltunp sport = :{}` names it), or choose another port",
            address.port()
        ),
        io::ErrorKind::PermissionDenied => "; a port under 1024 needs root or CAP_NET_BIND_SERVICE".into(),
        io::ErrorKind::AddrNotAvailable => "; no interface of this machine has that address".into(),
        _ => String::new(),
    };
    anyhow!("cannot listen on {address}: {error}{hint}")
}
