//! One connection, from accept to close.

mod handshake;
pub mod limiter;
pub mod preamble;

use std::sync::Arc;

use crate::runtime::socket::Socket;
use crate::service::connection::{self, Connection};
use crate::service::frontend::{Frontend, Site, Target};
use crate::service::{close, connect, files, relay};
use crate::telemetry::outcome::{Outcome, Reason};
use crate::transport::stream::Stream;

pub async fn run(mut connection: Connection, socket: Socket, frontend: Arc<Frontend>) {
    let outcome = connection::contain_panic(|| serve(&mut connection, socket, frontend)).await;
    connection.finish(outcome.err().unwrap_or(Reason::Completed.into()));
}

/// The boxes keep each step's state out of the task, which is all that an idle connection holds.
async fn serve(connection: &mut Connection, socket: Socket, frontend: Arc<Frontend>) -> Result<(), Outcome> {
    let (mut client, mut answer) = Box::pin(open(connection, socket, frontend)).await?;
    match &mut answer {
        Answer::Backend(backend) => relay::run(connection, &mut client, backend).await,
        Answer::Files(site) => Box::pin(files::serve(connection, &mut client, site)).await,
    }
}

enum Answer {
    Backend(Stream),
    Files(Arc<Site>),
}

/// Takes the frontend, so that a long connection keeps no old certificates alive after a reload.
async fn open(
    connection: &mut Connection,
    socket: Socket,
    frontend: Arc<Frontend>,
) -> Result<(Stream, Answer), Outcome> {
    connection.admit().inspect_err(|_| socket.reset())?;
    let pass = connection.shard.clone().begin_handshake(connection);
    let (preamble, received) = preamble::read(connection, &socket, &frontend).await?;
    let (mut client, service) = handshake::run(connection, socket, received, &frontend).await?;
    drop(pass);
    let answer = match &service.target {
        Target::Backends(upstream) => connect::run(connection, &client, upstream, preamble).await.map(Answer::Backend),
        Target::Files(site) => Ok(Answer::Files(site.clone())),
        Target::Refuse => Err(Reason::UnknownName.into()),
    };
    if answer.is_err() {
        close::reset_after_flush(connection, &mut client).await;
    }
    Ok((client, answer?))
}
