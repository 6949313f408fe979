"""The stand-in Hub's branches, tags and pull requests."""

import json

from tests.support.stand_in_http import Refusal


class RefRoutes:
    """The part of `StandInHub` that lists and makes refs. A commit opens a pull request."""

    def _writable(self, request, repo_id, revision, proposing=False):
        """Any token that is not for reading alone may open a pull request, and add to one of its user's."""
        repo = self._repo(request, repo_id)
        own = [f"refs/pr/{number}" for number, one in enumerate(repo.pull_requests, 1) if one["author"] == "me"]
        proposing = proposing or "create_pr" in request.query or revision in own
        self._signed_in(request, required=True)
        self._repo(request, repo_id, write=self.role == "read" or not proposing)
        if revision not in repo.refs:
            raise Refusal(404, f"Invalid rev id: {revision}", "RevisionNotFound")
        return repo

    def list_refs(self, request, repo_id):
        def listed(refs, kind):
            names = (name for name in refs if not name.startswith("refs/"))
            return [{"name": name, "ref": f"refs/{kind}/{name}", "targetCommit": refs[name]} for name in names]

        repo = self._repo(request, repo_id)
        return {"branches": listed(repo.refs, "heads"), "tags": listed(repo.tags, "tags"), "converts": []}

    def create_branch(self, request, repo_id, branch):
        repo = self._repo(request, repo_id, write=True)
        if branch in repo.refs:
            raise Refusal(409, f"Reference already exists: refs/heads/{branch}")
        repo.refs[branch] = repo.at(json.loads(request.body).get("startingPoint", "main"))[0]
        return {}

    def create_tag(self, request, repo_id, revision):
        repo, tag = self._repo(request, repo_id, write=True), json.loads(request.body)["tag"]
        if tag in repo.tags:
            raise Refusal(409, "Tag reference exists already")
        repo.tags[tag] = repo.at(revision)[0]
        return {}

    def discussions(self, request, repo_id):
        found = [
            {"num": number, "title": one["title"], "status": one["status"], "author": {"name": one["author"]}}
            | {"isPullRequest": True, "createdAt": "2025-01-01T00:00:00.000Z"}
            | {"repo": {"name": repo_id, "type": "model"}}
            for number, one in enumerate(self._repo(request, repo_id).pull_requests, 1)
            if all(request.query.get(key, one[key]) == one[key] for key in ("author", "status"))
        ]
        return {"discussions": found, "count": len(found), "start": 0}
