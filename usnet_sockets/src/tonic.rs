//! Lets tonic's server use our Tokio streams, and report a request's addresses.

use tonic::transport::server::{Connected, TcpConnectInfo};

use crate::tokio::TcpStream;

impl Connected for TcpStream {
    type ConnectInfo = TcpConnectInfo;

    fn connect_info(&self) -> TcpConnectInfo {
        TcpConnectInfo {
            local_addr: self.local_addr().ok(),
            remote_addr: self.peer_addr().ok(),
        }
    }
}
