apt_install nftables iproute2 python3
