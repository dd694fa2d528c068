//! Answers a request from a folder.

mod download;
pub mod reply;
#[cfg(test)]
mod tests;

use std::sync::Arc;

pub use self::download::Download;
use self::download::disk_interrupted;
use self::reply::Body;
use crate::file_store::{Content, Site};
use crate::http::Status;
use crate::http::path::FilePath;
use crate::service::connection::Served;
use crate::service::http::client::Client;
use crate::service::http::exchange::Exchange;
use crate::telemetry::outcome::{Outcome, Reason};

/// Returns the download if it has paused for a move.
pub async fn serve<C: Client>(
    exchange: &mut Exchange<'_, C>,
    site: &Arc<Site>,
) -> Result<Option<Box<Download>>, Outcome> {
    let connection = exchange.connection;
    let limits = &connection.settings.limits;
    let request = &exchange.request;
    let path = if request.is_read() { FilePath::parse(&request.target) } else { Err(Status::METHOD_NOT_ALLOWED) };
    let entry = match path {
        Ok(path) => connection.shard.files.entry(site, path.relative(), limits),
        Err(status) => return exchange.refuse(status).await.map(|()| None),
    };
    let found = exchange.deadline.race(entry.found()).await.map_err(disk_interrupted)?;
    let (mut response, body) =
        reply::answer(request, exchange.original_target.as_ref().unwrap_or(&request.target), found);
    // A body is never read, so nothing after it can be.
    response.keep_alive = request.framing.is_empty();
    let (variant, range) = match body {
        Body::Text(text) => return exchange.reply(response, &text).await.map(|()| None),
        Body::File(variant, range) => (variant, range),
    };
    match &variant.content {
        Content::Memory(bytes) => {
            exchange.begin(&mut response)?;
            exchange.send_all(&bytes[range.start as usize..range.end as usize]).await.map(|()| None)
        }
        Content::Disk { file, version, path } => {
            let Some(open) = connection.shard.open_files.hold(site.lanes, file, version.inode, limits) else {
                if let Some(more) = connection.shard.throttle(Reason::Descriptors) {
                    log::warn!("no descriptor is left for another download: raise `ulimit -Hn` or LimitNOFILE{more}");
                }
                return exchange.refuse(Status::UNAVAILABLE).await.map(|()| None);
            };
            let mut download = Download::new(open, *version, path.clone(), range);
            // The lookup holds descriptors of its own, which a long download must not keep.
            drop(entry);
            exchange.begin(&mut response)?;
            drop(response);
            Ok((Box::pin(download.send(exchange)).await? == Served::Paused).then(|| Box::new(download)))
        }
    }
}
