//! Has the exchange in the clear that comes before the handshake on a listener with `starttls`.

use std::sync::LazyLock;

use super::receive::receive;
use crate::config::Starttls;
use crate::routing::frontend::Frontend;
use crate::runtime::ring::Socket;
use crate::service::connection::TcpConnection;
use crate::service::peer::PeerInfo;
use crate::service::{close, starttls};
use crate::starttls::{Exchange, Step};
use crate::telemetry::outcome::{Outcome, Reason, Stage};
use crate::tls::hello::HANDSHAKE_RECORD;
use crate::transport::Stream;

/// Returns the socket once the client has begun its hello, which is then all that `received` holds.
pub async fn run(
    connection: &TcpConnection,
    protocol: Starttls,
    socket: Socket,
    received: &mut Vec<u8>,
    frontend: &Frontend,
    peer: &PeerInfo,
) -> Result<Socket, Outcome> {
    connection.stage.set(Stage::Handshake);
    static HOST: LazyLock<String> = LazyLock::new(|| rustix::system::uname().nodename().to_string_lossy().into());
    let mut out = Vec::new();
    let mut exchange = Exchange::start(protocol, &HOST, &mut out);
    let mut has_spoken = false;
    let outcome = loop {
        has_spoken |= !received.is_empty();
        let step = exchange.advance(received, &mut out);
        socket.write(&std::mem::take(&mut out));
        match step {
            Step::Continue if receive(connection, &socket, received).await? => {}
            Step::Continue if has_spoken => break Outcome::because(Reason::NotTls, "it left without asking for TLS"),
            Step::Continue => return Err(Reason::Probe.into()),
            Step::StartTls if received.is_empty() && !receive(connection, &socket, received).await? => {
                return Err(Reason::ClientLeft.into());
            }
            Step::StartTls if received[0] == HANDSHAKE_RECORD => return Ok(socket),
            Step::StartTls => break Outcome::because(Reason::NotTls, "it asked for TLS, and went on in the clear"),
            Step::Cancel(request) => break starttls::cancel_query(connection, &socket, &request, frontend, peer).await,
            Step::Quit => break Outcome::because(Reason::NotTls, "it left without asking for TLS"),
            Step::Refuse(cause) => break Outcome::because(Reason::NotTls, cause),
        }
    };
    close::after_refusal(connection, &mut Stream::plain(socket, Vec::new())).await;
    Err(outcome)
}
