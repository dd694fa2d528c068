//! A small HTTP client for requests to certificate authorities. It blocks, so it must not run on a shard.
//!
//! The server is not trusted: each request has a deadline and each response a size limit. The client takes its proxy
//! from the environment, follows no redirects, and keeps no connection open between requests.

use std::sync::Arc;
use std::time::Duration;

use ::http::{Request, Response};
use anyhow::{Context, anyhow};
use rustls::pki_types::CertificateDer;
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::{Agent, Proxy};

use super::env_proxy;

const MAX_HEAD_BYTES: usize = 16 << 10;

/// A blocking HTTP client with limits on time and on the size of a response.
#[derive(Clone)]
pub struct HttpClient {
    agent: Agent,
    timeout: Duration,
    max_body_bytes: usize,
}

impl HttpClient {
    /// `timeout` covers a whole request, from the name lookup to the last byte. HTTPS trusts only `roots`.
    pub fn new(timeout: Duration, max_body_bytes: usize, roots: &[CertificateDer<'_>]) -> Self {
        let roots: Vec<_> = roots.iter().map(|root| Certificate::from_der(root).to_owned()).collect();
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()))
            .root_certs(RootCerts::new_with_certs(&roots))
            .build();
        let config = Agent::config_builder()
            .tls_config(tls)
            .proxy(None)
            .max_redirects(0)
            .max_idle_connections(0)
            .max_response_header_size(MAX_HEAD_BYTES)
            .http_status_as_error(false)
            .timeout_global(Some(timeout))
            .user_agent(concat!("ringbolt/", env!("CARGO_PKG_VERSION")))
            .build();
        Self { agent: config.new_agent(), timeout, max_body_bytes }
    }

    /// Returns the whole response, whatever its status. A redirect is returned like any other response.
    pub fn send(&self, request: Request<Vec<u8>>) -> anyhow::Result<Response<Vec<u8>>> {
        let Some(proxy) = env_proxy::for_uri(request.uri(), |name| std::env::var(name).ok())? else {
            return self.send_through(None, request);
        };
        let context = format!("through the proxy {}:{}", proxy.host(), proxy.port());
        self.send_through(Some(proxy), request).context(context)
    }

    fn send_through(&self, proxy: Option<Proxy>, request: Request<Vec<u8>>) -> anyhow::Result<Response<Vec<u8>>> {
        let request = self.agent.configure_request(request).proxy(proxy).build();
        let response = if request.body().is_empty() && request.method().is_safe() {
            self.agent.run(request.map(drop))
        } else {
            self.agent.run(request)
        };
        let (head, body) = response.map_err(|error| self.explain(error))?.into_parts();
        let body = body.into_with_config().limit(self.max_body_bytes as u64).read_to_vec();
        Ok(Response::from_parts(head, body.map_err(|error| self.explain(error))?))
    }

    fn explain(&self, error: ureq::Error) -> anyhow::Error {
        match error {
            ureq::Error::Timeout(_) => anyhow!("no answer within {}", humantime::format_duration(self.timeout)),
            ureq::Error::BodyExceedsLimit(_) | ureq::Error::LargeResponseHeader(..) => {
                anyhow!("the reply is too large")
            }
            ureq::Error::Protocol(error) => anyhow!("the reply is not valid HTTP: {error}"),
            error if error.to_string().contains("CaUsedAsEndEntity") => {
                anyhow!("its certificate is a CA's own: give it one with CA:FALSE, or one that this CA has issued")
            }
            ureq::Error::Io(error) => error.into(),
            other => other.into(),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Read, Write};
    use std::net::TcpListener;
    use std::thread;

    use rustls::{ServerConfig, ServerConnection, StreamOwned};

    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(60);

    fn respond(mut stream: impl Read + Write, response: &str) {
        BufReader::new(&mut stream).lines().map_while(Result::ok).find(String::is_empty);
        let _ = stream.write_all(response.as_bytes());
    }

    fn get(client: &HttpClient, scheme: &str, listener: &TcpListener) -> anyhow::Result<Response<Vec<u8>>> {
        client.send_through(None, Request::get(format!("{scheme}://{}/", listener.local_addr()?)).body(Vec::new())?)
    }

    /// Fetches `response` from a local server, with a limit of four bytes for the body.
    fn fetch(response: &str) -> anyhow::Result<Response<Vec<u8>>> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        thread::scope(|scope| {
            scope.spawn(|| respond(listener.accept().unwrap().0, response));
            get(&HttpClient::new(TIMEOUT, 4, &[]), "http", &listener)
        })
    }

    #[test]
    fn a_body_must_be_complete_and_within_the_limit() {
        assert_eq!(fetch("HTTP/1.0 200 OK\r\n\r\nabcd").unwrap().body(), b"abcd");
        assert_eq!(fetch("HTTP/1.0 200 OK\r\n\r\nabcde").unwrap_err().to_string(), "the reply is too large");
        assert!(fetch("HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\nabc").is_err());
        assert!(fetch("not HTTP\r\n\r\n").is_err());
    }

    #[test]
    fn redirects_and_error_statuses_are_returned() {
        for status in [302, 503] {
            let response = format!("HTTP/1.1 {status} X\r\nLocation: /other\r\nContent-Length: 0\r\n\r\n");
            assert_eq!(fetch(&response).unwrap().status().as_u16(), status);
        }
    }

    #[test]
    fn plain_http_is_forwarded_by_the_proxy() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Proxy::new(&listener.local_addr().unwrap().to_string()).unwrap();
        let url = format!("http://{}/ocsp", listener.local_addr().unwrap());
        let request = Request::get(&url).body(Vec::new()).unwrap();
        thread::scope(|scope| {
            let response = scope.spawn(|| HttpClient::new(TIMEOUT, 4, &[]).send_through(Some(proxy), request));
            let mut socket = listener.accept().unwrap().0;
            let lines = BufReader::new(&socket).lines().map_while(Result::ok);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            socket.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").unwrap();
            assert_eq!(head[0], format!("GET {url} HTTP/1.1"));
            assert_eq!(response.join().unwrap().unwrap().status(), 204);
        });
    }

    #[test]
    fn a_silent_server_times_out() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let error = get(&HttpClient::new(Duration::from_millis(50), 4, &[]), "http", &listener).unwrap_err();
        assert_eq!(error.to_string(), "no answer within 50ms");
    }

    #[test]
    fn https_trusts_only_the_given_roots() {
        let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        let chain = vec![identity.cert.der().clone()];
        let config = ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(chain.clone(), identity.signing_key.serialize_der().try_into().unwrap());
        let config = Arc::new(config.unwrap());
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        for roots in [&chain[..], &[]] {
            let result = thread::scope(|scope| {
                scope.spawn(|| {
                    let tls = ServerConnection::new(config.clone()).unwrap();
                    let stream = StreamOwned::new(tls, listener.accept().unwrap().0);
                    respond(stream, "HTTP/1.1 204 No Content\r\n\r\n");
                });
                get(&HttpClient::new(TIMEOUT, 4, roots), "https", &listener)
            });
            assert_eq!(result.is_ok(), !roots.is_empty(), "{result:?}");
        }
    }
}
