//! Active health checks. They speak PROXY and TLS just as clients' connections do.

use std::io::{self, Read, Write};
use std::time::Instant;

use rustls::{ClientConnection, StreamOwned};
use socket2::{Socket, Type};

use super::pool::Member;
use super::registry::{Group, Stop};
use crate::config::HealthCheck;
use crate::proxy_protocol::outgoing;
use crate::sys::timed::Timed;

const AT_ONCE: usize = 16;

pub fn keep_checking(group: &Group, check: &HealthCheck, stop: &Stop) {
    loop {
        let next_round = Instant::now() + check.interval;
        for members in group.pool.members().chunks(AT_ONCE) {
            let verdicts: Vec<_> = std::thread::scope(|scope| {
                // One miss can be a lost packet, so it takes two.
                let judge = |member| {
                    std::thread::Builder::new().spawn_scoped(scope, move || {
                        probe(group, check, member).or_else(|_| probe(group, check, member))
                    })
                };
                let judges: Vec<_> = members.iter().map(judge).collect();
                judges.into_iter().map(|judge| judge.ok()?.join().ok()).collect()
            });
            if stop.comes_by(Instant::now()) {
                return;
            }
            for (Member { endpoint, check, .. }, verdict) in members.iter().zip(verdicts) {
                match verdict {
                    // Our own lack says nothing about the backend.
                    Some(Err(error)) if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE)) => {}
                    Some(Ok(())) if endpoint.checked(*check, true) => {
                        log::info!("backend {} is up again", endpoint.label)
                    }
                    Some(Err(error)) if endpoint.checked(*check, false) => {
                        log::warn!("backend {} is down: its health check failed: {error}", endpoint.label)
                    }
                    _ => {}
                }
            }
        }
        if stop.comes_by(next_round) {
            return;
        }
    }
}

fn probe(group: &Group, check: &HealthCheck, member: &Member) -> io::Result<()> {
    let (address, deadline) = (&member.endpoint.address, Instant::now() + check.timeout);
    let socket = Socket::new(address.domain(), Type::STREAM, None)?;
    socket.connect_timeout(address, check.timeout)?;
    let mut socket = Timed { socket, deadline };
    socket.write_all(&group.settings.send_proxy.map(outgoing::local_header).unwrap_or_default())?;
    let Some((config, peer)) = group.tls.clone().zip(member.tls.as_deref()) else {
        return ask(&mut socket, check);
    };
    let mut config = rustls::ClientConfig::clone(&config);
    if check.path.is_some() {
        // The request is HTTP/1.1, whatever clients speak.
        let http2 = config.alpn_protocols.iter_mut().filter(|protocol| *protocol == b"h2");
        http2.for_each(|protocol| *protocol = b"http/1.1".to_vec());
        config.alpn_protocols.dedup();
    }
    let session = ClientConnection::new(config.into(), peer.name.clone()).map_err(io::Error::other)?;
    let mut stream = StreamOwned::new(session, socket);
    stream.conn.complete_io(&mut stream.sock)?;
    let verdict = ask(&mut stream, check);
    // Backends log an end without close_notify as an error.
    stream.conn.send_close_notify();
    let _ = stream.conn.write_tls(&mut stream.sock);
    verdict
}

fn ask(stream: &mut (impl Read + Write), check: &HealthCheck) -> io::Result<()> {
    let Some(path) = &check.path else { return Ok(()) };
    let host = check.host.as_deref().unwrap_or("localhost");
    stream.write_all(
        format!("GET {path} HTTP/1.1\r\nHost: {host}\r\nUser-Agent: ringbolt\r\nConnection: close\r\n\r\n").as_bytes(),
    )?;
    let mut start = [0; "HTTP/1.1 200".len()];
    stream.read_exact(&mut start)?;
    // Closing with the reply unread would be a reset, which backends log as an error.
    let _ = io::copy(&mut stream.take(64 << 10), &mut io::sink());
    match start.strip_prefix(b"HTTP/1.") {
        Some([_, b' ', b'2' | b'3', ..]) => Ok(()),
        _ => Err(io::Error::other(format!("GET {path} got \"{}\"", start.escape_ascii()))),
    }
}
