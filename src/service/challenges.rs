//! Looks up the answers to ACME challenges. A worker reads the storage, so the shard goes on serving meanwhile.

use rustls::sign::CertifiedKey;

use super::connection::Connection;
use crate::pki::acme::Challenges;
use crate::runtime::deadline::Deadline;

const HTTP_PATH: &str = "/.well-known/acme-challenge/";
/// The storage has a job class of its own, so that it and the served folders cannot hold each other up.
const JOB_CLASS: u64 = u64::MAX;

pub async fn tls_answer(connection: &Connection, challenges: &Challenges, name: &str) -> Option<CertifiedKey> {
    let challenges = challenges.clone();
    let name = name.to_owned();
    on_worker(connection, &connection.deadline, move || challenges.tls_answer(&name)).await
}

pub async fn http_answer(
    connection: &Connection,
    deadline: &Deadline,
    challenges: &Challenges,
    host: &str,
    path: &str,
) -> Option<String> {
    let token = path.strip_prefix(HTTP_PATH)?.to_owned();
    let name = Some(host.to_ascii_lowercase()).filter(|name| challenges.has(name))?;
    let challenges = challenges.clone();
    on_worker(connection, deadline, move || challenges.http_answer(&name, &token)).await
}

async fn on_worker<T: Send + 'static>(
    connection: &Connection,
    deadline: &Deadline,
    look_up: impl FnOnce() -> Option<T> + Send + 'static,
) -> Option<T> {
    deadline.race(connection.shard.process.disk.run(JOB_CLASS, look_up)).await.ok()?.ok()?
}
