package admit

// TokenSerials tell the present server token and agent token from earlier ones, and reveal nothing of them.
// Each grows when its token is replaced.
type TokenSerials struct{ Server, Agent int64 }

// A SerialSource knows the present TokenSerials.
type SerialSource interface{ TokenSerials() TokenSerials }

// TokenSerial returns the present serial of ServerToken or AgentToken, and zero for any other token.
func (r *Registry) TokenSerial(tokenID string) int64 {
	switch {
	case r.Serials == nil:
	case tokenID == ServerToken:
		return r.Serials.TokenSerials().Server
	case tokenID == AgentToken:
		return r.Serials.TokenSerials().Agent
	}
	return 0
}
