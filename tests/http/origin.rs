//! A backend that answers each request with its own name and the request's head, so a test sees what was forwarded.

use std::io::{self, BufReader, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use socket2::SockRef;

use crate::support::Ringbolt;
use crate::wire::{content_length, read_head};

/// It never answers `/hang`, and answers `/fail` with 500.
pub struct Origin {
    listener: Arc<TcpListener>,
    pub address: SocketAddr,
    heads: Arc<Mutex<Vec<String>>>,
}

impl Origin {
    pub fn new(name: &'static str) -> Self {
        let listener = Arc::new(TcpListener::bind("127.0.0.1:0").unwrap());
        let heads = Arc::new(Mutex::default());
        let origin = Self { address: listener.local_addr().unwrap(), listener: listener.clone(), heads: heads.clone() };
        thread::spawn(move || {
            while let Ok((socket, _)) = listener.accept() {
                let heads = heads.clone();
                thread::spawn(move || answer(name, &socket, &heads));
            }
        });
        origin
    }

    pub fn setting(&self) -> String {
        format!("backends = ['{}']", self.address)
    }

    /// Starts Ringbolt in the HTTP mode before this backend. `more` is the rest of the listener.
    pub fn behind(&self, top: &str, more: &str) -> Ringbolt {
        Ringbolt::start(top, &format!("mode = 'http'\n{}\n{more}", self.setting()))
    }

    pub fn heads(&self) -> Vec<String> {
        self.heads.lock().unwrap().clone()
    }
}

impl Drop for Origin {
    fn drop(&mut self) {
        let _ = SockRef::from(&*self.listener).shutdown(Shutdown::Both);
    }
}

fn answer(name: &str, mut socket: &TcpStream, heads: &Mutex<Vec<String>>) -> io::Result<()> {
    let mut reader = BufReader::new(socket);
    while let Some(head) = read_head(&mut reader) {
        heads.lock().unwrap().push(head.clone());
        io::copy(&mut reader.by_ref().take(content_length(&head) as u64), &mut io::sink())?;
        let status = match head.split(' ').nth(1) {
            Some("/hang") => continue,
            Some("/fail") => "500 Internal Server Error",
            _ => "200 OK",
        };
        let body = format!("{name} {head}");
        let fields = format!("Server: origin\r\nX-Powered-By: origin\r\nContent-Length: {}", body.len());
        socket.write_all(format!("HTTP/1.1 {status}\r\n{fields}\r\n\r\n{body}").as_bytes())?;
    }
    Ok(())
}
