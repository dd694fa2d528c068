//! Sends a client elsewhere, with its query.

use percent_encoding::{CONTROLS, utf8_percent_encode};

use super::answered::Answered;
use crate::config::Redirect;
use crate::http::{Request, Response, StatusCode};
use crate::service::http::client::Client;
use crate::service::http::error::RequestError;
use crate::service::http::exchange::Exchange;

pub async fn serve<C: Client>(exchange: &mut Exchange<'_, C>, redirect: &Redirect) -> Result<Answered, RequestError> {
    let (mut response, text) = Response::plain(redirect.status.try_into().unwrap_or(StatusCode::PERMANENT_REDIRECT));
    response.fields.push_display("Location", utf8_percent_encode(&location(redirect, &exchange.request), CONTROLS));
    exchange.reply(response, text.as_bytes()).await?;
    Ok(Answered::completed())
}

fn location(redirect: &Redirect, request: &Request) -> String {
    let to = redirect.to.replace("{host}", request.host());
    let (to, fragment) = to.split_at(to.find('#').unwrap_or(to.len()));
    let (base, own_query) = to.split_at(to.find('?').unwrap_or(to.len()));
    let (path, query) = request.target.split_at(request.path().len());
    let url = match base.trim_end_matches('/') {
        _ if !redirect.keep_path => base.to_owned(),
        // A browser would take what follows two slashes for a host.
        "" => format!("/{}", path.trim_start_matches(['/', '\\'])),
        base => format!("{base}{}", if path == "*" { "/" } else { path }),
    };
    let query = if own_query.is_empty() { query } else { &query.replacen('?', "&", 1) };
    format!("{url}{own_query}{query}{fragment}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_query_is_kept_and_a_path_never_becomes_a_host() {
        for (to, keep_path, target, expected) in [
            ("/new", false, "/old?a=1", "/new?a=1"),
            ("/new?b=2#top", false, "/old?a=1", "/new?b=2&a=1#top"),
            ("https://{host}:8443/", true, "/old?a=1", "https://site.test:8443/old?a=1"),
            ("/", true, "//\\other.test/x", "/other.test/x"),
        ] {
            let request = Request { target: target.into(), authority: "site.test:80".into(), ..Request::default() };
            assert_eq!(location(&Redirect { to: to.into(), status: 301, keep_path }, &request), expected);
        }
    }
}
