//! The public methods for socket options. Each is written once, for every type that has it.

/// Adds the named groups of methods to a type that has `fn socket(&self) -> &dyn Socket`.
macro_rules! methods {
    (@basics) => {
        /// Returns the socket's local address.
        pub fn local_addr(&self) -> std::io::Result<std::net::SocketAddr> {
            self.socket().local_addr()
        }

        /// Takes the error that the next call would have reported, if there is one: `SO_ERROR`.
        pub fn take_error(&self) -> std::io::Result<Option<std::io::Error>> {
            self.socket().take_error()
        }
    };
    (@nonblocking) => {
        /// Makes the calls that would wait fail with `WouldBlock` instead, on all handles.
        pub fn set_nonblocking(&self, nonblocking: bool) -> std::io::Result<()> {
            self.socket().set_nonblocking(nonblocking)
        }
    };
    (@timeouts) => {
        $crate::socket::methods!(@timeout set_read_timeout read_timeout "receiving");
        $crate::socket::methods!(@timeout set_write_timeout write_timeout "sending");
    };
    (@timeout $set:ident $get:ident $what:literal) => {
        #[doc = concat!("Makes ", $what, " give up with `WouldBlock` after this long. Zero is `InvalidInput`.")]
        pub fn $set(&self, dur: Option<std::time::Duration>) -> std::io::Result<()> {
            let kept = $crate::socket::settings::in_ticks(dur)?;
            self.socket().set(|kernel| kernel.$set(kept), |ours| ours.$get = kept)
        }

        #[doc = concat!("The timeout for ", $what, ", rounded up to the kernel's tick. By default there is none.")]
        pub fn $get(&self) -> std::io::Result<Option<std::time::Duration>> {
            self.socket().get(|kernel| kernel.$get(), |ours| ours.$get)
        }
    };
    // An option that is on or off, with socket2's calls and our field for it.
    (@flag $set:ident $get:ident $what:literal, $kernel_set:ident $kernel_get:ident, $ours:ident => $field:expr) => {
        #[doc = concat!("Sets whether ", $what, ".")]
        pub fn $set(&self, on: bool) -> std::io::Result<()> {
            self.socket().set(|kernel| kernel.$kernel_set(on), |$ours| $field = on)
        }

        #[doc = concat!("Whether ", $what, ".")]
        pub fn $get(&self) -> std::io::Result<bool> {
            self.socket().get(|kernel| kernel.$kernel_get(), |$ours| $field)
        }
    };
    // An option that is set on the kernel socket only. Our stack reads it from there.
    (@kernel_flag $set:ident $get:ident $what:literal, $kernel_set:ident $kernel_get:ident) => {
        #[doc = concat!("Sets whether ", $what, ". Call it before `bind`.")]
        pub fn $set(&self, on: bool) -> std::io::Result<()> {
            self.socket().ask(|kernel| kernel.$kernel_set(on))
        }

        #[doc = concat!("Whether ", $what, ".")]
        pub fn $get(&self) -> std::io::Result<bool> {
            self.socket().ask(|kernel| kernel.$kernel_get())
        }
    };
    // A byte of the IP header, which the kernel checks.
    (@byte $set:ident $get:ident $what:literal, $kernel_set:ident $kernel_get:ident, $ours:ident => $field:expr) => {
        #[doc = concat!("Sets ", $what, ".")]
        pub fn $set(&self, value: u32) -> std::io::Result<()> {
            let kernel = |kernel: &socket2::Socket| kernel.$kernel_set(value).and_then(|()| kernel.$kernel_get());
            self.socket().set_as_kept(kernel, |$ours, kept| $field = (kept as u8).into())
        }

        #[doc = concat!("Returns ", $what, ".")]
        pub fn $get(&self) -> std::io::Result<u32> {
            self.socket().get_or_default(|kernel| kernel.$kernel_get(), |$ours| Option::<u8>::from($field).map(u32::from))
        }
    };
    (@size $set:ident $get:ident $field:ident $size:ty, $what:literal) => {
        #[doc = concat!("Limits ", $what, ". Linux doubles the number, and keeps it within its own limits.")]
        pub fn $set(&self, size: $size) -> std::io::Result<()> {
            let kernel = |kernel: &socket2::Socket| kernel.$set(size as usize).and_then(|()| kernel.$get());
            self.socket().set_as_kept(kernel, |ours, kept| ours.$field = Some(kept))
        }

        #[doc = concat!("The limit on ", $what, ". On a connection that has none set, it is `SOCKET_BUFFER`'s default.")]
        pub fn $get(&self) -> std::io::Result<$size> {
            let size = self.socket().get(|kernel| kernel.$get(), |ours| ours.$field.unwrap_or(usnet_stack::options::MAX_WINDOW));
            size.map(|size| size as $size)
        }
    };
    (@sizes $size:ty) => {
        $crate::socket::methods!(@size set_recv_buffer_size recv_buffer_size receive_buffer $size, "the receive buffer (`SO_RCVBUF`)");
        $crate::socket::methods!(@size set_send_buffer_size send_buffer_size send_buffer $size, "the send buffer (`SO_SNDBUF`)");
    };
    (@buffers) => {
        $crate::socket::methods!(@sizes usize);
    };
    (@ttl) => {
        /// Sets the time to live of IPv4 packets, from 1 to 255.
        pub fn set_ttl(&self, ttl: u32) -> std::io::Result<()> {
            let kept = $crate::socket::settings::hop_limit(ttl)?;
            self.socket().set(|kernel| kernel.set_ttl_v4(ttl), |ours| ours.ip.hop_limit[0] = kept)
        }

        /// The time to live of IPv4 packets.
        pub fn ttl(&self) -> std::io::Result<u32> {
            self.socket().get_or_default(|kernel| kernel.ttl_v4(), |ours| ours.ip.hop_limit[0].map(u32::from))
        }
    };
    (@hops) => {
        $crate::socket::methods!(@byte set_unicast_hops_v6 unicast_hops_v6 "the hop limit of IPv6 packets",
            set_unicast_hops_v6 unicast_hops_v6, ours => ours.ip.hop_limit[1]);
    };
    (@classes) => {
        $crate::socket::methods!(@byte set_tos_v4 tos_v4 "the type of service of IPv4 packets",
            set_tos_v4 tos_v4, ours => ours.ip.traffic_class[0]);
        $crate::socket::methods!(@byte set_tclass_v6 tclass_v6 "the traffic class of IPv6 packets",
            set_tclass_v6 tclass_v6, ours => ours.ip.traffic_class[1]);
    };
    (@device) => {
        /// Binds the socket to the interface of this name, or with `None` unbinds it:
        /// `SO_BINDTODEVICE`.
        #[cfg(target_os = "linux")]
        pub fn bind_device(&self, interface: Option<&[u8]>) -> std::io::Result<()> {
            let index = self.socket().ask(|kernel| kernel.bind_device(interface).and_then(|()| kernel.device_index_v4()))?;
            self.socket().configure(&mut |ours| ours.ip.device = index.map(Into::into))
        }

        /// The name of the interface that the socket is bound to.
        #[cfg(target_os = "linux")]
        pub fn device(&self) -> std::io::Result<Option<Vec<u8>>> {
            self.socket().ask(|kernel| kernel.device())
        }
    };
    (@nodelay) => {
        $crate::socket::methods!(@flag set_nodelay nodelay
            "`TCP_NODELAY` is on, so that a small write is sent without waiting for an ACK",
            set_tcp_nodelay tcp_nodelay, ours => ours.nodelay);
    };
    (@keepalive) => {
        $crate::socket::methods!(@flag set_keepalive keepalive
            "an idle connection is probed, and fails with `TimedOut` if the peer has gone",
            set_keepalive keepalive, ours => ours.keepalive.enabled);

        /// Turns keep-alive on, with these times. If one is out of its range, that is
        /// `InvalidInput` and nothing is changed.
        pub fn set_tcp_keepalive(&self, params: &$crate::TcpKeepalive) -> std::io::Result<()> {
            let checked = params.to_socket2()?;
            self.socket().set(|kernel| kernel.set_tcp_keepalive(&checked), |ours| params.apply(&mut ours.keepalive))
        }
    };
    (@linger) => {
        /// Sets `SO_LINGER`: dropping the connection waits, for at most `dur` in whole seconds,
        /// until the peer has acknowledged all data and the FIN. With zero it sends an RST instead,
        /// and unsent data is lost.
        pub fn set_linger(&self, dur: Option<std::time::Duration>) -> std::io::Result<()> {
            let kept = dur.map(|dur| std::time::Duration::from_secs(dur.as_secs()));
            self.socket().set(|kernel| kernel.set_linger(dur), |ours| ours.linger = kept)
        }

        /// Makes dropping the connection reset it.
        pub fn set_zero_linger(&self) -> std::io::Result<()> {
            self.set_linger(Some(std::time::Duration::ZERO))
        }

        /// How long dropping the connection waits. By default it does not.
        pub fn linger(&self) -> std::io::Result<Option<std::time::Duration>> {
            self.socket().get(|kernel| kernel.linger(), |ours| ours.linger)
        }
    };
    (@only_v6) => {
        $crate::socket::methods!(@kernel_flag set_only_v6 only_v6 "`IPV6_V6ONLY` is on, so that `[::]` does not include IPv4", set_only_v6 only_v6);
    };
    (@reuse $set_address:ident $address:ident $set_port:ident $port:ident) => {
        $crate::socket::methods!(@kernel_flag $set_address $address
            "`SO_REUSEADDR` is on, so that ended connections do not hold a TCP port, and UDP sockets may share one",
            set_reuse_address reuse_address);
        $crate::socket::methods!(@kernel_flag $set_port $port
            "`SO_REUSEPORT` is on, so that one user's sockets may share the port and its peers", set_reuse_port reuse_port);
    };
    (@groups) => {
        $crate::socket::methods!(@flag set_broadcast broadcast "datagrams may be sent to a broadcast address",
            set_broadcast broadcast, ours => ours.broadcast);
        $crate::socket::methods!(@flag set_multicast_loop_v4 multicast_loop_v4 "this host's members of an IPv4 group get what is sent to it",
            set_multicast_loop_v4 multicast_loop_v4, ours => ours.multicast.loops[0]);
        $crate::socket::methods!(@flag set_multicast_loop_v6 multicast_loop_v6 "this host's members of an IPv6 group get what is sent to it",
            set_multicast_loop_v6 multicast_loop_v6, ours => ours.multicast.loops[1]);
        $crate::socket::methods!(@byte set_multicast_ttl_v4 multicast_ttl_v4 "the time to live of datagrams for IPv4 groups, by default 1",
            set_multicast_ttl_v4 multicast_ttl_v4, ours => ours.multicast.hop_limit[0]);
        $crate::socket::methods!(@byte set_multicast_hops_v6 multicast_hops_v6 "the hop limit of datagrams for IPv6 groups, by default 1",
            set_multicast_hops_v6 multicast_hops_v6, ours => ours.multicast.hop_limit[1]);

        /// Sends IPv4 multicast from the interface with this address: `IP_MULTICAST_IF`.
        pub fn set_multicast_if_v4(&self, interface: &std::net::Ipv4Addr) -> std::io::Result<()> {
            self.socket().set(|kernel| kernel.set_multicast_if_v4(interface), |ours| ours.multicast.interface_v4 = *interface)
        }

        /// Sends IPv6 multicast from the interface with this index: `IPV6_MULTICAST_IF`.
        pub fn set_multicast_if_v6(&self, interface: u32) -> std::io::Result<()> {
            self.socket().set(|kernel| kernel.set_multicast_if_v6(interface), |ours| ours.multicast.interface_v6 = interface)
        }
    };
    ($($group:ident),+) => {
        $($crate::socket::methods!(@$group);)+
    };
}

pub(crate) use methods;
