package tunnel

// resumeOffer asks to resume each session that is not listed.
func (c *Client) resumeOffer() *resumeOffer {
	if c.limits.cannotResume {
		return nil
	}
	offer := &resumeOffer{Timeout: c.options.ResumeTimeout, Sessions: map[string]resumeRequest{}}
	c.mu.Lock()
	defer c.mu.Unlock()
	for id, session := range c.resumable {
		if _, listed := c.sessions[session]; !listed {
			session.attempt++
			offer.Sessions[id] = resumeRequest{Secret: session.secret, Attempt: session.attempt}
		}
	}
	return offer
}

// resumed returns the session that a server has agreed to go on with, or nil if it begins a new one.
func (c *Client) resumed(handshake welcome) *agentSession {
	c.mu.Lock()
	defer c.mu.Unlock()
	if session := c.resumable[handshake.Server]; session != nil && handshake.Resumable != nil && handshake.Resumable.Secret == session.secret {
		return session
	}
	return nil
}

// replace ends the former session to the server of a new one.
func (c *Client) replace(session *agentSession) {
	c.mu.Lock()
	former := c.resumable[session.serverID]
	delete(c.resumable, session.serverID)
	if session.link.resumable != nil {
		c.resumable[session.serverID] = session
	}
	c.mu.Unlock()
	if former != nil {
		former.link.end(errNotResumed)
	}
}
