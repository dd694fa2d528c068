//! Answers a request from a folder.

mod download;
pub mod reply;
#[cfg(test)]
mod tests;

use std::rc::Rc;
use std::sync::Arc;

pub use self::download::Download;
use self::download::disk_interrupted;
use self::reply::Body;
use super::answered::{Answered, Unfinished};
use crate::config::Fallback;
use crate::file_store::{Content, Entry, Found, Site};
use crate::http::path::FilePath;
use crate::http::{Kind, StatusCode};
use crate::service::connection::{Connection, Served};
use crate::service::http::client::Client;
use crate::service::http::error::RequestError;
use crate::service::http::exchange::Exchange;
use crate::telemetry::outcome::Reason;

/// Returns `None` if the request is for the backends behind the root.
pub(super) async fn serve<C: Client>(
    exchange: &mut Exchange<'_, C>,
    site: &Arc<Site>,
) -> Result<Option<Answered>, RequestError> {
    let Connection { shard, settings, .. } = exchange.connection;
    let fallback = site.files.as_ref().and_then(|files| files.fallback.as_ref());
    let has_backends = matches!(fallback, Some(Fallback::Backends(_)));
    let request = &exchange.request;
    let path = if request.is_read() { FilePath::parse(&request.target) } else { Err(StatusCode::METHOD_NOT_ALLOWED) };
    if has_backends && (path.is_err() || request.fields.has(Kind::Upgrade)) {
        return Ok(None);
    }
    let mut entry = shard.files.entry(site, path.map_err(RequestError::routine)?.relative(), &settings.limits);
    match (exchange.deadline.race(entry.found()).await.map_err(disk_interrupted)?, fallback) {
        (Found::Nothing(_) | Found::Folder, _) if has_backends => return Ok(None),
        (Found::Nothing(StatusCode::NOT_FOUND), Some(Fallback::File(path))) => {
            entry = shard.files.entry(site, path.as_bytes(), &settings.limits);
        }
        _ => {}
    }
    send(exchange, site, entry).await.map(Some)
}

async fn send<C: Client>(
    exchange: &mut Exchange<'_, C>,
    site: &Site,
    entry: Rc<Entry>,
) -> Result<Answered, RequestError> {
    let connection = exchange.connection;
    let limits = &connection.settings.limits;
    let found = match lacks_final_slash(exchange) {
        true => &Found::Folder,
        false => exchange.deadline.race(entry.found()).await.map_err(disk_interrupted)?,
    };
    let (mut response, body) = reply::answer(&exchange.request, exchange.sent_target(), found);
    let (variant, range) = match body {
        Body::Text(text) => {
            return Ok(exchange.reply(response, text.as_bytes()).await.map(|()| Answered::completed())?);
        }
        Body::File(variant, range) => (variant, range),
    };
    match &variant.content {
        Content::Memory(bytes) => {
            exchange.begin(&mut response)?;
            exchange.send_all(&bytes[range.start as usize..range.end as usize]).await?;
            Ok(Answered::completed())
        }
        Content::Disk { file, version, path } => {
            let charge = exchange.charge_descriptor()?;
            let Some(open) = connection.shard.open_files.hold(site.classes, file, version.inode, limits) else {
                if let Some(more) = connection.shard.throttle(Reason::Descriptors) {
                    log::warn!("no descriptor is left for another download: raise `ulimit -Hn` or LimitNOFILE{more}");
                }
                return Err(RequestError::routine(StatusCode::SERVICE_UNAVAILABLE));
            };
            let mut download = Download::new(open, *version, path.clone(), range);
            // The lookup holds descriptors of its own, which a long download must not keep.
            drop(entry);
            exchange.begin(&mut response)?;
            drop(response);
            let served = Box::pin(download.send(exchange)).await?;
            drop(charge);
            Ok(if served == Served::Paused {
                Answered::Paused(Box::new(Unfinished::Download(download)))
            } else {
                Answered::completed()
            })
        }
    }
}

/// Whether a rewrite has made a folder of a path such as `/docs`. The relative links of its index need the slash.
fn lacks_final_slash<C>(exchange: &Exchange<'_, C>) -> bool {
    let lacks_slash = |target: &String| target.split('?').next().is_some_and(|path| !path.ends_with('/'));
    exchange.original_target.as_ref().is_some_and(lacks_slash) && exchange.request.path().ends_with('/')
}
