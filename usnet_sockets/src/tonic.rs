//! Lets tonic's server take our streams, and tell a request where it is from.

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
