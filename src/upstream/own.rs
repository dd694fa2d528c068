//! The backend connections that belong to one client's connection, and end with it.

use std::cell::RefCell;
use std::net::IpAddr;
use std::rc::Rc;

use super::idle::{BackendConnection, ConnectionKind, IdleBackends, Owner, Scope};
use super::pool::{Pick, Pool};
use crate::admission::ClientCharge;

/// Beyond this, the login that has been unused for longest is closed, and its client has to log in again.
const MAX_LOGINS: usize = 8;

pub struct OwnBackends {
    /// Connections without a login wait in the shard's idle lists, and expire there.
    owner: Owner,
    logins: RefCell<Vec<Login>>,
}

/// A connection that NTLM or Negotiate has logged in. It is kept however long it is idle.
struct Login {
    /// This tells the people behind one forwarder apart.
    client: IpAddr,
    connection: Box<BackendConnection>,
    _charge: ClientCharge,
}

impl OwnBackends {
    pub fn new(idle: &Rc<IdleBackends>) -> Self {
        Self { owner: Owner::new(idle), logins: RefCell::default() }
    }

    pub fn scope(&self) -> Scope {
        self.owner.scope()
    }

    pub fn put_idle(&self, connection: Box<BackendConnection>, limit: usize) {
        self.owner.put(connection, limit);
    }

    pub fn has_login(&self) -> bool {
        !self.logins.borrow().is_empty()
    }

    /// Takes the client's latest login at any member of `pool`, whichever backend's turn it is.
    pub fn take_login(
        &self,
        client: IpAddr,
        kind: ConnectionKind,
        pool: &Pool,
    ) -> Option<(Box<BackendConnection>, Pick)> {
        let mut logins = self.logins.borrow_mut();
        for ended in logins.extract_if(.., |login| !login.connection.is_quiet()) {
            ended.connection.close();
        }
        let mut fitting = logins
            .iter()
            .enumerate()
            .filter(|(_, login)| login.client == client && login.connection.kind() == kind)
            .rev();
        let (index, pick) =
            fitting.find_map(|(index, login)| Some((index, pool.pick_exactly(&login.connection.endpoint)?)))?;
        Some((logins.remove(index).connection, pick))
    }

    pub fn put_login(&self, client: IpAddr, mut connection: Box<BackendConnection>, charge: ClientCharge) {
        if !connection.is_quiet() {
            return connection.close();
        }
        let mut logins = self.logins.borrow_mut();
        if logins.len() == MAX_LOGINS {
            logins.remove(0).connection.close();
        }
        logins.push(Login { client, connection, _charge: charge });
    }
}

impl Drop for OwnBackends {
    fn drop(&mut self) {
        for login in self.logins.take() {
            login.connection.close();
        }
    }
}
