package transport

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"sigs.k8s.io/apiserver-network-proxy/konnectivity-client/proto/client"

	"github.com/postern-project/postern/host/plaintext"
)

const (
	// connectID names the one connection of a stream. The client dials once in each, and takes 0 for none.
	connectID = 1
	// settleWait holds back a destination that speaks first. The client drops what
	// arrives before its dial has returned, and only its own first packet shows that it has.
	settleWait   = 250 * time.Millisecond
	greetingWait = 5 * time.Second
	packetSize   = 64 << 10
	window       = 1 << 20
)

// Dial connects to a HOST:PORT. Its error's text goes to the client.
type Dial func(ctx context.Context, target string) (io.ReadWriteCloser, error)

// NewGRPCServer returns a server of Konnectivity's ProxyService. Its Stop returns once every connection has ended.
func NewGRPCServer(dial Dial) *grpc.Server {
	server := grpc.NewServer(
		grpc.StaticStreamWindowSize(window), grpc.StaticConnWindowSize(window),
		grpc.ConnectionTimeout(greetingWait), grpc.WaitForHandlers(true),
	)
	client.RegisterProxyServiceServer(server, service{dial: dial})
	return server
}

type service struct {
	client.UnimplementedProxyServiceServer

	dial Dial
}

// An exchange is one stream. Only the handler sends, and only receive reads.
type exchange struct {
	stream client.ProxyService_ProxyServer
	// ctx ends when the client is done with the connection, or with the dial.
	ctx     context.Context
	end     context.CancelFunc
	request chan *client.DialRequest
	conn    chan io.Writer // gets the destination once it is dialled
	settled chan struct{}  // closed at the client's first data
}

func (s service) Proxy(stream client.ProxyService_ProxyServer) error {
	e := &exchange{stream: stream, request: make(chan *client.DialRequest, 1), conn: make(chan io.Writer, 1), settled: make(chan struct{})}
	e.ctx, e.end = context.WithCancel(stream.Context())
	defer e.end()
	go e.receive()

	var request *client.DialRequest
	select {
	case request = <-e.request:
	case <-e.ctx.Done():
		return status.Error(codes.InvalidArgument, "a stream must start with DIAL_REQ")
	}
	answer := &client.DialResponse{Random: request.GetRandom()}
	conn, err := s.connect(e.ctx, request)
	if err != nil {
		answer.Error = err.Error()
	} else {
		answer.ConnectID = connectID
		defer conn.Close()
		defer context.AfterFunc(e.ctx, func() { _ = conn.Close() })()
		e.conn <- conn
	}
	if err := stream.Send(&client.Packet{Type: client.PacketType_DIAL_RSP, Payload: &client.Packet_DialResponse{DialResponse: answer}}); err != nil {
		return err
	}
	select {
	case <-e.settled:
	case <-e.ctx.Done():
	case <-time.After(settleWait):
	}
	if conn == nil {
		return nil
	}
	return e.send(conn)
}

func (s service) connect(ctx context.Context, request *client.DialRequest) (io.ReadWriteCloser, error) {
	if request.GetProtocol() != "tcp" {
		return nil, fmt.Errorf("400 Bad Request: only tcp is carried, not %.20q", request.GetProtocol())
	}
	return s.dial(ctx, request.GetAddress())
}

// receive ends the exchange at anything but data, be it CLOSE_REQ, DIAL_CLS or a second dial.
func (e *exchange) receive() {
	defer e.end()
	packet, err := e.stream.Recv()
	if err != nil || packet.GetDialRequest() == nil {
		return
	}
	e.request <- packet.GetDialRequest()
	var conn io.Writer
	for {
		if packet, err = e.stream.Recv(); err != nil || packet.GetData().GetConnectID() != connectID {
			return
		}
		if conn == nil {
			select {
			case conn = <-e.conn:
				close(e.settled)
			case <-e.ctx.Done():
				return
			}
		}
		// A destination that has stopped reading may still have an answer on its way.
		_, _ = conn.Write(packet.GetData().GetData())
	}
}

func (e *exchange) send(conn io.Reader) error {
	// Send has encoded a packet by the time it returns, so one buffer serves.
	buffer := make([]byte, packetSize)
	for {
		n, err := conn.Read(buffer)
		// The client takes an empty packet for the end.
		if n > 0 {
			data := &client.Data{ConnectID: connectID, Data: buffer[:n]}
			if err := e.stream.Send(&client.Packet{Type: client.PacketType_DATA, Payload: &client.Packet_Data{Data: data}}); err != nil {
				return err
			}
		}
		if err != nil {
			closed := &client.CloseResponse{ConnectID: connectID}
			if !errors.Is(err, io.EOF) && e.ctx.Err() == nil {
				closed.Error = plaintext.Line(err.Error(), 200)
			}
			return e.stream.Send(&client.Packet{Type: client.PacketType_CLOSE_RSP, Payload: &client.Packet_CloseResponse{CloseResponse: closed}})
		}
	}
}
