# Carries one port's connections over stdin and stdout, as framing.py describes. Every Debian image has Perl.
# It keeps no count of its own window, which apt's requests never fill.
use strict;
use IO::Select;
use IO::Socket::INET;

my ($OPEN, $DATA, $CREDIT, $CLOSE, $DATAGRAM, $PIECE_COST) = (0, 1, 5, 7, 9, 128);
my $listener = IO::Socket::INET->new(LocalAddr => "127.0.0.1:$ARGV[0]", Listen => 64) or die $@;
my $waiting = IO::Select->new($listener, \*STDIN);
my ($count, $unread, %sockets, %numbers) = (0, "");
$SIG{PIPE} = "IGNORE";
$| = 1;

sub tell_owner { print pack "C N N/a*", @_ }

sub forget {
    $waiting->remove(delete $sockets{$numbers{$_[0]}});
    tell_owner $CLOSE, delete $numbers{$_[0]}, "";
    close $_[0];
}

tell_owner $DATAGRAM, 0, "";
while (my ($ready) = $waiting->can_read) {
    if ($ready == $listener) {
        my $socket = $listener->accept or next;
        $waiting->add($sockets{$numbers{$socket} = ++$count} = $socket);
        tell_owner $OPEN, $count, '{"address": "", "port": 0}';
    } elsif (my $number = $numbers{$ready}) {
        my $data;
        sysread($ready, $data, 65536) ? tell_owner($DATA, $number, $data) : forget $ready;
    } else {
        sysread STDIN, $unread, 1 << 20, length $unread or exit;
        while (length($unread) >= 9 and length($unread) >= 9 + unpack("x5 N", $unread)) {
            my ($kind, $number, $data) = unpack "C N N/a*", $unread;
            substr $unread, 0, 9 + length($data), "";
            my $socket = $sockets{$number} or next;
            if ($kind == $DATA) {
                print $socket $data;
                tell_owner $CREDIT, $number, pack "N", $PIECE_COST + length $data;
            } elsif ($kind != $CREDIT) {
                forget $socket;
            }
        }
    }
}
