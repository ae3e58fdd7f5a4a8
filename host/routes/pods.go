package routes

// Pods returns the pods of a namespace, or of all if it is empty, in no order.
func (x *Index) Pods(namespace string) (pods []*Pod) {
	x.mu.RLock()
	defer x.mu.RUnlock()
	for key, pod := range x.pods {
		if namespace == "" || key.namespace == namespace {
			pods = append(pods, pod)
		}
	}
	return pods
}
