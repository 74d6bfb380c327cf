apt_install git iproute2 nftables python3
